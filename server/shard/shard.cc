#include "server/shard/shard.h"

#include <utility>
#include <vector>

namespace offloadd {
namespace {

// Half the trainer's timeout, so that the reader fails and not the training.
Seconds LeaseTimeout(const wire::Open& open) {
  return Seconds((open.timeout_seconds() > 0 ? open.timeout_seconds() : 1800) / 2);
}

}  // namespace

StatusOr<std::shared_ptr<Shard>> Shard::Create(const wire::Open& open, int64_t owner,
                                               Resources& machine) {
  ASSIGN_OR_RETURN(ShardRoot root, ShardRoot::Create(open, owner, machine));
  auto shard = std::make_shared<Shard>(std::move(root));
  const absl::MutexLock lock(&shard->parts_mutex_);
  shard->RefreshSummary();
  return shard;
}

StatusOr<std::shared_ptr<Shard>> Shard::Recover(int64_t id, Resources& machine) {
  ASSIGN_OR_RETURN(ShardRoot root, ShardRoot::Recover(id, machine));
  auto shard = std::make_shared<Shard>(std::move(root));
  const absl::MutexLock lock(&shard->parts_mutex_);
  RETURN_IF_ERROR(RecoverParts(shard->parts_));
  shard->root_.UpgradeLayout();
  // Before the restart of the update, since this daemon does not owe the trainer that step.
  shard->RefreshSummary();
  Updater& updater = shard->parts_.updater;
  if (!updater.finished()) updater.Start();
  shard->interrupted_ = updater.has_blocks();
  return shard;
}

Shard::Shard(ShardRoot root)
    : root_(std::move(root)),
      attachment_(root_.record(), root_.resources().descriptor_store),
      leases_(std::make_shared<Leases>(root_.resources().pool, LeaseTimeout(root_.identity()))),
      parts_(root_, *leases_, *history_) {}

Shard::~Shard() {
  // First, so that a kill here leaves memfds that nothing leads to, and not a shard with holes.
  root_.RemoveFromDescriptorStore();
  leases_->EndAll("the job was freed");
}

void Shard::ResumeIdleWork() {
  if (parts_.updater.finished()) parts_.forecaster.Resume();
}

Status Shard::FinishUpdate() {
  parts_.forecaster.Pause();
  if (parts_.updater.finished()) return {};
  RETURN_IF_ERROR(parts_.updater.Finish());
  RefreshSummary();
  return {};
}

Status Shard::AfterUpdate(absl::FunctionRef<Status(ShardParts&)> use) {
  const absl::MutexLock lock(&parts_mutex_);
  RETURN_IF_ERROR(FinishUpdate());
  Status status = use(parts_);
  RefreshSummary();
  ResumeIdleWork();
  return status;
}

Status Shard::Deliver(const wire::Deliver& deliver) {
  const absl::MutexLock lock(&parts_mutex_);
  if (deliver.more_follow() || !parts_.updater.finished()) RETURN_IF_ERROR(FinishUpdate());
  Status status = DeliverGradients(parts_, deliver);
  RefreshSummary();
  if (!deliver.more_follow()) ResumeIdleWork();
  return status;
}

SpareKeeper::GivenBack Shard::GiveBackMemory() {
  // Without the lock, which a shard that has nothing to give may hold for long.
  if (Summarize().optional_bytes == 0) return SpareKeeper::GivenBack::kNothing;
  const absl::MutexLock lock(&parts_mutex_);
  if (!FinishUpdate().ok()) return SpareKeeper::GivenBack::kNothing;
  if (attachment_.client().empty()) parts_.spares.EndLoan();
  const SpareKeeper::GivenBack given = parts_.spares.GiveBack();
  RefreshSummary();
  ResumeIdleWork();
  return given;
}

Status Shard::Await(const wire::Await& await, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const bool over, PartsBesideUpdate().updater.Await(await, reply));
  if (!over) return {};
  // The time until the next request is free to catch up in. Whoever has the lock sees to that too.
  if (PartsBesideUpdate().updater.early() > 0 && parts_mutex_.TryLock()) {
    if (FinishUpdate().ok()) ResumeIdleWork();
    parts_mutex_.Unlock();
  }
  const absl::MutexLock lock(&summary_mutex_);
  summary_.returned_sequence = summary_.sequence;
  summary_.update_seconds = reply.update_seconds();
  return {};
}

Status Shard::Get(const wire::Get& get, wire::Reply& reply) {
  return PartsBesideUpdate().extents.Get(get, reply);
}

wire::ShardProgress Shard::ProgressForNewTrainer() {
  const absl::MutexLock lock(&parts_mutex_);
  const Status update = FinishUpdate();
  wire::ShardProgress progress = ProgressOf(parts_, identity());
  progress.set_updated(parts_.log.committed().commit.updated());
  if (!update.ok()) {
    progress.set_damage(std::string(update.message()));
  } else if (parts_.log.prepared()) {
    parts_.log.LoadNextPrepare(*progress.mutable_prepared());
    progress.mutable_prepared()->clear_extra();
  }
  return progress;
}

void Shard::NoteCleanExit() {
  const absl::MutexLock lock(&parts_mutex_);
  parts_.log.NoteCleanExit();  // It touches nothing that the idle work does.
}

StatusOr<std::unique_ptr<Reader>> Shard::OpenReader(bool for_trainer,
                                                    wire::ShardProgress& progress) {
  const absl::MutexLock lock(&parts_mutex_);
  RETURN_IF_ERROR(FinishUpdate());
  if (for_trainer) RETURN_IF_ERROR(parts_.state.load().CheckNone());
  progress = ProgressOf(parts_, identity());
  progress.set_has_trainer(!attachment_.client().empty());
  if (for_trainer) progress.set_extents(parts_.extents.size());
  return NewReader(for_trainer ? Leases::Holder::kTrainer : Leases::Holder::kExport);
}

StatusOr<Snapshot> Shard::TakeSnapshot() {
  const absl::MutexLock lock(&parts_mutex_);
  RETURN_IF_ERROR(FinishUpdate());
  ASSIGN_OR_RETURN(auto reader, NewReader(Leases::Holder::kInspection));
  return Snapshot{Summarize(), ProgressOf(parts_, identity()).damage(), parts_.statistics.known(),
                  std::move(reader)};
}

StatusOr<std::unique_ptr<Reader>> Shard::NewReader(Leases::Holder holder) {
  // From now on a block changes only in or after an update, which waits for the reader to pass it.
  // The idle work stays paused until the trainer's next request.
  parts_.lagging.CatchUpAll();
  std::vector<TensorStatistics> tensors = parts_.statistics.ByTensor();
  ASSIGN_OR_RETURN(auto lease, leases_->Take(parts_.extents.ShareLayout(), holder));
  return std::make_unique<Reader>(leases_, std::move(lease), std::move(tensors), root_.rule(),
                                  parts_.state.load().CheckNone(), root_.resources());
}

// It follows every request, so its cost must not grow with the shard.
void Shard::RefreshSummary() {
  const StepLog& log = parts_.log;
  const ExtentList& extents = parts_.extents;
  const wire::Commit& commit = log.committed().commit;
  const absl::MutexLock lock(&summary_mutex_);
  summary_.parameters = extents.layout().parameters;
  summary_.memory_bytes = root_.memory_bytes() + log.memory_bytes() + extents.memory_bytes() +
                          parts_.spares.memory_bytes();
  summary_.optional_bytes = parts_.spares.optional_bytes();
  summary_.disk_bytes = extents.disk_bytes();
  summary_.steps = log.steps();
  summary_.skipped_steps = log.skipped_steps();
  summary_.grad_norm = commit.sequence() > 0 ? std::optional(commit.grad_norm()) : std::nullopt;
  summary_.has_state = parts_.state.has_state();
  summary_.admissions = extents.size() + (extents.has_sums() ? 1 : 0);
  summary_.sequence = log.sequence();
  summary_.admitted_request_bytes = log.admitted_request_bytes();
  summary_.settings = log.committed().settings;
  if (const double seconds = parts_.updater.seconds(); seconds > 0) {
    summary_.update_seconds = seconds;
  }
  if (!parts_.updater.has_blocks()) summary_.returned_sequence = log.sequence();
}

ShardSummary Shard::Summarize() const {
  const absl::MutexLock lock(&summary_mutex_);
  return summary_;
}

}  // namespace offloadd
