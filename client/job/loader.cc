// Saving a job, and loading one.
#include <cmath>
#include <filesystem>
#include <set>

#include "base/text.h"
#include "client/job/job.h"
#include "client/job/tensor_pairing.h"

namespace offloadd {
namespace {

// By now the state is partly overwritten, so a read that fails is worth another try.
constexpr int kReadTries = 3;

// A save goes on while the trainer may change its working folder.
StatusOr<std::string> AbsolutePath(const char* folder) {
  if (folder == nullptr || *folder == '\0') return Invalid("the checkpoint's folder has no name");
  std::error_code error;
  const auto path = std::filesystem::absolute(folder, error);
  if (error) return FileError(error.value(), "find", folder);
  return path.string();
}

}  // namespace

Status Job::BeginCheckpointCall(Council::Intent intent) {
  if (rig_->lockstep() && outbound_.in_pass()) {
    return Invalid("a checkpoint cannot be saved or loaded inside a backward pass");
  }
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(rig_->AwaitCourier());
  if (saving_) std::exchange(saving_, nullptr)->Wait(rig_->patience()).IgnoreError();
  return council_.AnnounceAll(intent, Status());
}

StatusOr<std::shared_ptr<Saving>> Job::Save(const char* where,
                                            const std::optional<StatusOr<StepOptions>>& given) {
  RETURN_IF_ERROR(BeginCheckpointCall(Council::Intent::kSave));
  const auto folder = AbsolutePath(where);
  Status status = folder.status();
  if (given) status.Update(given->ok() ? CheckPrepare((*given)->prepare, 0) : given->status());
  RETURN_IF_ERROR(council_.AgreeAll(status));
  wire::Prepare settings = given ? (*given)->prepare : settings_;
  Complete(settings);

  CheckpointWriter::Position position = {rig_->model().rank(), rig_->data().rank()};
  ASSIGN_OR_RETURN(const Council::Grid ranks, council_.GatherAll(""));
  for (const auto& stage : ranks) position.stage_sizes.push_back(std::ssize(stage));
  auto writer =
      std::make_unique<CheckpointWriter>(*folder, std::move(position), rig_->patience().timeout);
  const auto begun = writer->Begin();
  RETURN_IF_ERROR(council_.AgreeAll(begun.status()));
  ASSIGN_OR_RETURN(const Council::Grid names, council_.GatherAll(*begun));

  wire::Open mine = identity_;
  mine.set_epoch(rig_->transport().epoch());
  status = writer->Join(names[0][0]);
  auto reader = ShardReader::Open(rig_->transport().session().address(), mine, rig_->patience());
  status.Update(reader.status());
  status = council_.AgreeAll(SaveFailure(*folder, status));
  if (!status.ok()) return writer->Conclude(status);
  return saving_ = std::make_shared<Saving>(*std::move(reader), std::move(writer),
                                            std::move(settings), *folder);
}

Status Job::FinishSave() { return council_.AgreeAll(saving_->Wait(rig_->patience())); }

StatusOr<Job::Loading> Job::OpenCheckpoint(const char* where,
                                           std::span<const TensorSpec> tensors) const {
  ASSIGN_OR_RETURN(const std::string folder, AbsolutePath(where));
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  const std::string source = "the checkpoint in " + Quoted(folder);
  const std::vector<Stage>& stages = reader.manifest().stages;
  if (std::ssize(stages) != rig_->model().size()) {
    return Invalid(source, " was saved by ", stages.size(), " model-parallel ranks, not ",
                   rig_->model().size());
  }
  const Stage& stage = stages[rig_->model().rank()];
  RETURN_IF_ERROR(CheckAlgorithm(static_cast<wire::Algorithm>(stage.rule->algorithm), source));
  ASSIGN_OR_RETURN(auto index, MatchTensors(tensors, stage.tensors, source, &stage.tensor_steps));
  RETURN_IF_ERROR(reader.SelectStage(rig_->model().rank()));
  return Loading{folder, std::move(reader), std::move(index)};
}

// Reads all that this rank will load, so that damage is found while the job is still untouched.
Status Job::Verify(Loading& loading, wire::Restore& restore) {
  const Manifest& manifest = loading.reader.manifest();
  const Stage& stage = manifest.stages[rig_->model().rank()];
  restore.set_steps(manifest.steps);
  restore.set_skipped_steps(manifest.skipped_steps);
  *restore.mutable_settings() = stage.settings;
  ASSIGN_OR_RETURN(*restore.mutable_settings()->mutable_extra(),
                   loading.reader.ReadExtra(rig_->data().rank() % std::ssize(stage.ranks)));
  const std::set<int64_t> edited(stage.settings.edited_tensors().begin(),
                                 stage.settings.edited_tensors().end());
  restore.mutable_settings()->clear_edited_tensors();
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    const int64_t saved = loading.saved_index[tensor];
    if (edited.contains(saved)) restore.mutable_settings()->add_edited_tensors(tensor);
    restore.add_tensor_steps(stage.tensor_steps[saved]);
    const int64_t first = plan_.tensor(tensor).first_element();
    RETURN_IF_ERROR(
        state_.ForEachRun(tensor, [&](int64_t, int64_t, int64_t element, int64_t count) -> Status {
          RETURN_IF_ERROR(rig_->CheckCancelled());
          return loading.reader.Verify(saved, states(), first + element, count);
        }));
  }
  return {};
}

Status Job::Overwrite(Loading& loading) {
  WriteBatch batch(*rig_);
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    const int64_t first = plan_.tensor(tensor).first_element();
    const auto copy = [&](int64_t segment, int64_t offset, int64_t element,
                          int64_t count) -> Status {
      for (int state = 0; state < states(); ++state) {
        const auto which = static_cast<wire::State>(wire::STATE_MASTER + state);
        ASSIGN_OR_RETURN(char* to,
                         batch.Add(segment, which, offset, count, DType::kFloat32, false));
        Status status = absl::UnknownError("");
        for (int tries = 0; tries < kReadTries && !status.ok(); ++tries) {
          status =
              loading.reader.Read(loading.saved_index[tensor], state, first + element, count, to);
        }
        RETURN_IF_ERROR(status);
      }
      return {};
    };
    RETURN_IF_ERROR(state_.ForEachRun(tensor, copy));
  }
  return batch.Flush();
}

Status Job::BeginLoad(const std::string& folder, size_t restore_bytes) {
  wire::Request request;
  request.mutable_begin_load()->set_folder(folder);
  request.mutable_begin_load()->set_restore_bytes(static_cast<int64_t>(restore_bytes));
  return rig_->Call(request).status();
}

Status Job::AbandonLoad() {
  wire::Request request;
  request.mutable_abandon_load();
  return rig_->Call(request).status();
}

Status Job::BeginWrites() {
  RETURN_IF_ERROR(inbound_.Drain());
  Status begun = council_.Agree(rig_->data(), BeginLoad("", 0));
  if (IsRefusal(begun)) AbandonLoad().IgnoreError();
  return begun;
}

Status Job::EndWrites(StatusOr<StepOptions> given) {
  wire::Request request;
  wire::Restore& restore = *request.mutable_restore();
  const auto describe = [&]() -> Status {
    RETURN_IF_ERROR(given.status());
    *restore.mutable_settings() = given->prepare;
    Complete(*restore.mutable_settings());
    restore.set_steps(last_step_.number);
    wire::Request which;
    for (int64_t extent = 0; restore.tensor_steps_size() < plan_.tensor_count(); ++extent) {
      which.mutable_describe()->set_extent(extent);
      ASSIGN_OR_RETURN(const wire::Reply reply, rig_->Call(which));
      restore.mutable_tensor_steps()->MergeFrom(reply.tensor_steps());
    }
    return {};
  };
  RETURN_IF_ERROR(council_.Agree(rig_->data(), describe()));
  ASSIGN_OR_RETURN(const uint64_t id, council_.DrawId());
  restore.set_load_id(id);
  RETURN_IF_ERROR(council_.Agree(rig_->data(), Fatal(rig_->Call(request).status())));
  settings_ = std::move(given->prepare);
  return {};
}

Status Job::Load(const char* folder, Stream stream) {
  RETURN_IF_ERROR(BeginCheckpointCall(Council::Intent::kLoad));
  auto loading = OpenCheckpoint(folder, plan_.tensors());
  wire::Request request;
  RETURN_IF_ERROR(council_.AgreeAll(loading.ok() ? Verify(*loading, *request.mutable_restore())
                                                 : loading.status()));
  ASSIGN_OR_RETURN(const uint64_t id, council_.DrawId());
  request.mutable_restore()->set_load_id(id);
  const Status begun = council_.AgreeAll(BeginLoad(loading->folder, request.ByteSizeLong()));
  if (IsRefusal(begun)) AbandonLoad().IgnoreError();
  RETURN_IF_ERROR(begun);
  RETURN_IF_ERROR(Fatal(outbound_.Discard(0, plan_.tensor_count())));
  Status status = Overwrite(*loading);
  if (IsRefusal(status)) {
    status =
        Error(absl::StatusCode::kDataLoss, status.message(),
              ". It was whole a moment before, so the job is now half loaded and cannot go on");
  }
  RETURN_IF_ERROR(council_.AgreeAll(status));
  RETURN_IF_ERROR(council_.AgreeAll(Fatal(rig_->Call(request).status())));
  RETURN_IF_ERROR(Fatal(ScanForEdits(stream)));
  ASSIGN_OR_RETURN(wire::ShardProgress progress, RefillSlots(false));
  return ReturnWeights(std::move(progress), OFFLOAD_CHECKPOINT);
}

StatusOr<wire::ShardProgress> Job::RefillSlots(bool take_over) {
  wire::Request request;
  request.mutable_refill_slots()->set_take_over(take_over);
  auto reply = rig_->Call(request);
  RETURN_IF_ERROR(council_.AgreeAll(Fatal(reply.status())));
  return std::move(*reply->mutable_progress());
}

// Brings back the weights that RefillSlots has put in the slots, and goes on from the daemon's
// step.
Status Job::ReturnWeights(wire::ShardProgress progress, offload_source source) {
  source_ = source;
  sequence_ = progress.sequence();
  settings_ = std::move(*progress.mutable_last());
  std::ranges::fill(ever_edited_, 0);
  for (const int64_t tensor : settings_.edited_tensors()) {
    if (tensor >= 0 && tensor < plan_.tensor_count()) ever_edited_[tensor] = 1;
  }
  has_stepped_ = just_resumed_ = false;
  last_step_ = {.number = progress.steps(),
                .skipped = std::isfinite(progress.grad_norm()) ? 0 : 1,
                .grad_norm = progress.grad_norm()};
  outbound_.set_deliveries(progress.deliveries());
  outbound_.SuggestOrder({settings_.bucket_order().begin(), settings_.bucket_order().end()});
  std::ranges::fill(edited_, 0);
  std::ranges::fill(master_written_, 0);
  inbound_.Start(Flags(plan_.tensor_count(), 1), true);
  return Fatal(inbound_.Drain());
}

}  // namespace offloadd
