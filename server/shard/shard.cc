// A shard's life and memory. Its steps, state and loads are in the other shard_*.cc files.
#include "server/shard/shard.h"

#include <algorithm>

namespace offloadd {
namespace {

Status CheckOpen(const wire::Open& open, const Resources& resources) {
  if (open.rank() < 0 || open.rank() >= open.world_size() || open.model_parallel_rank() < 0 ||
      std::ssize(open.program()) > kMaxNameBytes) {
    return Invalid("a shard needs a rank within its world and a short program name");
  }
  if (!wire::Storage_IsValid(open.storage())) return Invalid("unknown storage ", open.storage());
  if (!IsAlgorithm(open.algorithm())) return Invalid("unknown algorithm");
  if (open.storage() == wire::STORAGE_NVME && resources.disk.folder().empty()) {
    return Invalid(
        "storage=\"nvme\" needs a daemon with --nvme-dir. For one that the library starts, set "
        "OFFLOADD_NVME_DIR");
  }
  return CheckJobName(open.name());
}

// The Prepare that every shard has room for: one with 1 MiB of `extra` and notes.
int64_t UsualStepBytes(int64_t tensors, int64_t segments, int64_t groups) {
  return (1 << 20) + (64 << 10) + 16 * tensors + 4 * segments + 96 * groups;
}

// Two prepares and two commits; and the request, as it arrives and as it is parsed.
int64_t MemoryForSteps(int64_t request_bytes) {
  return request_bytes / 2 * 5 + (request_bytes > kOrdinaryRequestBytes ? 2 * request_bytes : 0);
}

// Apart from `number`.
bool LaidOutAlike(const wire::Add& ours, wire::Add theirs) {
  theirs.set_number(ours.number());
  return theirs.SerializeAsString() == ours.SerializeAsString();
}

}  // namespace

std::string JobIdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

std::string LabelOf(const Shard& shard) {
  const wire::Open& open = shard.identity();
  return absl::StrCat("job ", JobIdText(open.job_id()),
                      open.name().empty() ? "" : " " + Quoted(open.name()), " rank ", open.rank(),
                      " (", Printable(open.program()), ")");
}

StatusOr<std::shared_ptr<Shard>> Shard::Create(const wire::Open& open, int64_t owner,
                                               Resources& machine) {
  Resources& resources = machine.For(open);
  RETURN_IF_ERROR(CheckOpen(open, resources));
  RETURN_IF_ERROR(resources.CheckDescriptors());
  auto shard = std::make_shared<Shard>(resources);
  shard->open_ = open;
  const auto described = static_cast<int>(open.ByteSizeLong());
  const int64_t bytes = WholePages(sizeof(ShardRecord) + described);
  Region region;
  const auto allocate = [&]() -> Status {
    ASSIGN_OR_RETURN(region, AllocateRegion("offloadd-shard", bytes, resources.pool));
    return {};
  };
  ASSIGN_OR_RETURN(shard->grant_,
                   resources.budget.Admit(bytes + kSessionBytes, "a job", allocate, kSessionBytes));
  *region.At<ShardRecord>(0) = {.layout_version = ShardRecord::kLayoutVersion,
                                .tenancy = {.owner = owner},
                                .open_bytes = described,
                                .accumulating = open.accumulate() ? 1 : 0};
  open.SerializeToArray(region.At<char>(sizeof(ShardRecord)), described);
  DescriptorStore::Ticket ticket = resources.descriptor_store.Put(region.fd(), true);
  shard->records_ = {std::move(region), std::move(ticket)};
  RETURN_IF_ERROR(shard->OpenRecords());
  return shard;
}

StatusOr<std::shared_ptr<Shard>> Shard::Recover(int64_t id, Resources& resources) {
  ASSIGN_OR_RETURN(KeptRegion records, KeptRegion::Recover(id, resources));
  ShardRecord& record = *records.At<ShardRecord>(0);
  if (record.layout_version > ShardRecord::kLayoutVersion) {
    return Error(absl::StatusCode::kUnimplemented, "it has layout ", record.layout_version,
                 ", of a later release");
  }
  wire::Open open;
  if (!open.ParseFromArray(&record + 1, static_cast<int>(record.open_bytes))) {
    return absl::DataLossError("its records are damaged");
  }
  if (!IsAlgorithm(open.algorithm())) {
    return absl::UnimplementedError("it has an optimizer of a later release");
  }
  auto shard = std::make_shared<Shard>(resources.For(open));
  shard->records_ = std::move(records);
  shard->open_ = std::move(open);
  shard->grant_ = resources.budget.Assume(shard->records_.size() + kSessionBytes, kSessionBytes);
  if (record.layout_version < 3) record.since_3 = {};
  RETURN_IF_ERROR(shard->OpenRecords());
  Publish(record.layout_version, ShardRecord::kLayoutVersion);
  const Layout& layout = shard->layout();
  shard->step_bytes_ = std::max(
      {UsualStepBytes(std::ssize(layout.tensors), std::ssize(layout.segments), layout.groups),
       shard->prepares_[0].capacity(), shard->prepares_[1].capacity()});
  const int64_t for_steps = MemoryForSteps(shard->step_bytes_);
  shard->step_grant_ = resources.budget.Assume(for_steps, for_steps);
  shard->UpdateSummary();
  if (record.settled != record.sequence) shard->StartUpdate();
  shard->interrupted_ = !shard->update_blocks_.empty();
  return shard;
}

Status Shard::OpenRecords() {
  // Half the trainer's patience, so that the reader fails and not the training.
  const double timeout = open_.timeout_seconds() > 0 ? open_.timeout_seconds() : 1800;
  leases_ = std::make_shared<Leases>(resources_.pool, Seconds(timeout / 2));
  tenancy_.Open(record().tenancy, record().since_3.cut_off, resources_.descriptor_store);
  if (const int64_t id = record().since_3.open_load_id; id != 0) {
    ASSIGN_OR_RETURN(load_, KeptRegion::Recover(id, resources_));
  }
  for (const int parity : {0, 1}) {
    RETURN_IF_ERROR(prepares_[parity].Open(record().prepare_ids[parity], resources_));
    RETURN_IF_ERROR(commits_[parity].Open(record().commit_ids[parity], resources_));
  }
  for (int64_t id = record().first_extent_id; id != 0;) {
    ASSIGN_OR_RETURN(const auto extent,
                     Extent::Recover(id, record().accumulating != 0, open_, resources_));
    Extent::Append(extent, *layout_);
    id = extent->record().next_id;
  }
  prepares_[record().prepared == record().sequence + 1 ? 1 - now() : now()].Load(prepare_);
  commits_[now()].Load(commit_);
  wire::Prepare last;
  prepares_[now()].Load(last);
  NoteSettings(last);
  returned_ = record().sequence;
  UpdateSummary();
  return {};
}

Shard::~Shard() {
  // First, so that a kill here leaves parts that nothing leads to, and not a shard with holes.
  records_.ticket.reset();
  if (leases_) leases_->EndAll("the job was freed");
  if (update_) update_->AwaitAll().IgnoreError();
}

// What is admitted stays so, and so a job never loses the room for a step that it has once made.
Status Shard::AdmitSteps(int64_t request_bytes) {
  if (request_bytes <= step_bytes_) return {};
  request_bytes += request_bytes / 8;
  const int64_t more = MemoryForSteps(request_bytes) - Budget::BytesOf(step_grant_);
  ASSIGN_OR_RETURN(Budget::Grant grant,
                   resources_.budget.Admit(
                       more, "the step's record", [] { return Status(); }, more));
  Budget::Merge(step_grant_, std::move(grant));
  step_bytes_ = request_bytes;
  UpdateSummary();
  return {};
}

Placement Shard::PlacementFor(RamShare share) const {
  const bool confined = resources_.disk.folder().empty() && open_.storage() == wire::STORAGE_AUTO;
  // What is kept back is for the trainers, and for what the job asks for later.
  const int64_t left = resources_.budget.Available().bytes + share.returning_bytes;
  const int64_t room = left / 5 * 4 / share.sharers - (16 << 20);
  return {confined ? wire::STORAGE_RAM : open_.storage(), room, open_.job_id(), schema()};
}

StatusOr<int> Shard::Add(const wire::Add& add, RamShare share) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const int64_t extents = std::ssize(layout().extents);
  if (add.number() >= 1 && add.number() <= extents) {
    const Extent& extent = *layout().extents[add.number() - 1];
    if (LaidOutAlike(extent.description(), add)) return extent.exchange().fd();
    return Invalid("the library lays the tensors out otherwise than the one that made the job");
  }
  if (add.number() != 0 && add.number() != extents + 1) return Invalid("an extent is missing");
  if (extents == kMaxExtents) {
    return Invalid("tensors may be added to a job ", kMaxExtents, " times");
  }
  ASSIGN_OR_RETURN(const auto extent, Extent::Create(add, layout(), record().accumulating != 0,
                                                     PlacementFor(share), resources_));
  const int64_t tensors = std::ssize(layout().tensors) + add.tensors_size();
  int64_t groups = layout().groups;
  for (const wire::Tensor& tensor : add.tensors())
    groups = std::max<int64_t>(groups, tensor.group() + 1);
  RETURN_IF_ERROR(AdmitSteps(
      UsualStepBytes(tensors, std::ssize(layout().segments) + add.segments_size(), groups)));
  // A commit must not fail: by the time it arrives, other ranks may have gone ahead.
  for (JournalEntry& entry : commits_) RETURN_IF_ERROR(entry.MakeRoom(tensors + 64, resources_));
  for (JournalEntry& entry : prepares_) RETURN_IF_ERROR(entry.MakeRoom(0, resources_));
  // Again, now that it has its descriptors, since others may have been admitted meanwhile.
  RETURN_IF_ERROR(CheckDescriptorsFor(Claimant::kNewJob));
  Publish(record().prepared, 0);
  Publish(extents == 0 ? record().first_extent_id : layout().extents.back()->record().next_id,
          extent->id());
  if (layout_.use_count() > 1) layout_ = std::make_shared<Layout>(layout());
  Extent::Append(extent, *layout_);
  UpdateSummary();
  return extent->exchange().fd();
}

Status Shard::Retract(const wire::Retract& retract) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const int64_t extents = std::ssize(layout().extents);
  if (retract.number() == extents + 1) return {};
  if (extents == LastingExtents() || (retract.number() != 0 && retract.number() != extents)) {
    return absl::FailedPreconditionError("there is no new extent to take back");
  }
  KeepExtents(extents - 1);
  return {};
}

int64_t Shard::LastingExtents() const {
  return std::max(record().used_extents[now()], open_load() != nullptr ? open_load()->extents : 0);
}

void Shard::KeepExtents(int64_t count) {
  if (count == std::ssize(layout().extents)) return;
  auto kept = std::make_shared<Layout>();
  for (int64_t e = 0; e < count; ++e) Extent::Append(layout().extents[e], *kept);
  Publish(record().prepared, 0);
  Publish(count == 0 ? record().first_extent_id : kept->extents.back()->record().next_id, 0);
  layout_ = std::move(kept);
  UpdateSummary();
}

wire::ShardProgress Shard::StandLocked() const {
  const ShardRecord& shard = record();
  wire::ShardProgress progress;
  *progress.mutable_open() = open_;
  progress.set_sequence(shard.sequence);
  progress.set_steps(shard.steps[now()]);
  progress.set_skipped_steps(shard.skipped_steps[now()]);
  progress.set_deliveries(shard.deliveries);
  progress.set_writes(shard.writes);
  progress.set_extents(LastingExtents());
  progress.set_has_state(shard.sequence > 0 || shard.restored != 0);
  progress.set_merged(shard.merged == shard.sequence + 1);
  progress.set_grad_norm(commit_.grad_norm());
  progress.set_load_id(shard.since_3.last_load);
  progress.set_left_cleanly(shard.since_3.left_cleanly == shard.sequence + 1);
  const bool overwritten = shard.overwritten == shard.sequence + 1;
  if (const LoadRecord* load = open_load()) {
    progress.set_loading(load_.At<char>(sizeof(LoadRecord)), load->folder_bytes);
    progress.set_load_has_written(load->written != 0 || overwritten);
    progress.set_damage("its state was being overwritten by a load that has not ended");
  } else if (overwritten) {
    progress.set_damage("its state was being overwritten, and no step has followed");
  }
  return progress;
}

void Shard::NoteCleanExit() {
  const Lock lock(mutex_);
  Publish(record().since_3.left_cleanly, record().sequence + 1);
}

wire::ShardProgress Shard::Stand() {
  auto settled = Settle();
  const Lock lock = settled.ok() ? *std::move(settled) : Lock(mutex_);
  wire::ShardProgress progress = StandLocked();
  progress.set_updated(commit_.updated());
  if (record().settled != record().sequence) {
    progress.set_damage(std::string(update_->AwaitAll().message()));
  } else if (record().prepared == record().sequence + 1) {
    prepares_[1 - now()].Load(*progress.mutable_prepared());
    progress.mutable_prepared()->clear_extra();
  }
  return progress;
}

StatusOr<std::unique_ptr<Reader>> Shard::Lend(bool to_trainer, wire::ShardProgress& progress) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (to_trainer) RETURN_IF_ERROR(CheckNoOpenLoad());
  progress = StandLocked();
  progress.set_has_trainer(!tenancy_.client().empty());
  if (to_trainer) progress.set_extents(std::ssize(layout().extents));
  return NewReader(to_trainer ? Leases::Holder::kTrainer : Leases::Holder::kExport);
}

void Shard::UpdateSummary() {
  ShardSummary summary = {.parameters = layout().parameters,
                          .memory_bytes = Budget::BytesOf(grant_) + Budget::BytesOf(step_grant_),
                          .steps = record().steps[now()],
                          .skipped_steps = record().skipped_steps[now()],
                          .has_state = record().sequence > 0 || record().restored != 0,
                          .admissions = std::ssize(layout().extents) + record().accumulating,
                          .sequence = record().sequence,
                          .settings = settings_};
  if (commit_.sequence() > 0) summary.grad_norm = commit_.grad_norm();
  for (const auto& extent : layout().extents) {
    summary.memory_bytes += extent->memory_bytes();
    summary.disk_bytes += extent->disk_bytes();
  }
  const std::lock_guard lock(summary_mutex_);
  const double seconds = update_ ? update_->seconds() : 0;
  summary.update_seconds = seconds > 0 ? seconds : summary_.update_seconds;
  summary_ = summary;
}

ShardSummary Shard::Summarize() const {
  const std::lock_guard lock(summary_mutex_);
  return summary_;
}

}  // namespace offloadd
