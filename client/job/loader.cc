#include "client/job/loader.h"

#include <utility>

namespace offloadd {

StatusOr<CheckpointSource> Loader::Open(const char* where,
                                        std::span<const TensorSpec> tensors) const {
  ASSIGN_OR_RETURN(const std::string folder, AbsoluteFolder(where));
  return CheckpointSource::Open(context_, folder, options_.rule(), tensors);
}

StatusOr<CheckpointSource> Loader::OpenAndVerify(const char* folder, wire::Restore& restore) const {
  ASSIGN_OR_RETURN(CheckpointSource checkpoint, Open(folder, plan_.tensors()));
  ASSIGN_OR_RETURN(restore, checkpoint.ReadRestore());
  RETURN_IF_ERROR(checkpoint.VerifyShare(plan_));
  return checkpoint;
}

Status Loader::VerifyWhole(const std::string& folder, std::span<const TensorSpec> tensors) {
  const auto verify = [&]() -> Status {
    ASSIGN_OR_RETURN(CheckpointSource checkpoint, Open(folder.c_str(), tensors));
    for (int64_t t = context_.data().rank(); t < std::ssize(tensors); t += context_.data().size()) {
      ASSIGN_OR_RETURN(const int64_t count, CheckTensor(tensors[t].description));
      RETURN_IF_ERROR(checkpoint.VerifyTensor(t, count));
    }
    return {};
  };
  return exchange_.AgreeAll(verify());
}

Status Loader::Load(const char* folder, Stream stream) {
  RETURN_IF_ERROR(saver_.BeginCheckpointCall(RankExchange::Intent::kLoad));
  wire::Request restore;
  auto checkpoint = OpenAndVerify(folder, *restore.mutable_restore());
  RETURN_IF_ERROR(exchange_.AgreeAll(checkpoint.status()));
  ASSIGN_OR_RETURN(const uint64_t id, exchange_.DrawId());
  restore.mutable_restore()->set_load_id(id);
  RETURN_IF_ERROR(AbandonIfRefused(
      exchange_.AgreeAll(BeginLoad(checkpoint->folder(), restore.ByteSizeLong()))));

  // From here on the job changes, so no failure is a refusal.
  RETURN_IF_ERROR(Fatal(pipeline_.sender().Discard(0, plan_.tensor_count())));
  Status status = checkpoint->CopyToDaemon(plan_, options_.rule());
  if (IsRefusal(status)) {
    status =
        Error(absl::StatusCode::kDataLoss, status.message(),
              ". It was whole a moment before, so the job is now half loaded and cannot go on");
  }
  RETURN_IF_ERROR(exchange_.AgreeAll(status));
  RETURN_IF_ERROR(exchange_.AgreeAll(Fatal(context_.Call(restore).status())));
  RETURN_IF_ERROR(Fatal(edits_.Scan(stream)));
  ASSIGN_OR_RETURN(wire::ShardProgress shard, RefillSlots(/*take_over=*/false));
  source_ = OFFLOAD_CHECKPOINT;
  return stepper_.ContinueFrom(std::move(shard));
}

Status Loader::BeginWrites() {
  RETURN_IF_ERROR(pipeline_.receiver().Drain());
  return AbandonIfRefused(exchange_.Agree(context_.data(), BeginLoad("", 0)));
}

Status Loader::EndWrites(GivenStep settings) {
  wire::Request request;
  wire::Restore& restore = *request.mutable_restore();
  RETURN_IF_ERROR(exchange_.Agree(context_.data(), DescribeWrites(settings, restore)));
  ASSIGN_OR_RETURN(const uint64_t id, exchange_.DrawId());
  restore.set_load_id(id);
  RETURN_IF_ERROR(exchange_.Agree(context_.data(), Fatal(context_.Call(request).status())));
  stepper_.set_settings(std::move(settings->prepare));
  return {};
}

// The step counts stay as the caller has set them.
Status Loader::DescribeWrites(const GivenStep& settings, wire::Restore& restore) {
  RETURN_IF_ERROR(settings.status());
  *restore.mutable_settings() = settings->prepare;
  stepper_.AddOwnSettings(*restore.mutable_settings());
  restore.set_steps(stepper_.last_step().number);
  wire::Request request;
  for (int64_t extent = 0; restore.tensor_steps_size() < plan_.tensor_count(); ++extent) {
    request.mutable_describe()->set_extent(extent);
    ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
    restore.mutable_tensor_steps()->MergeFrom(reply.tensor_steps());
  }
  return {};
}

Status Loader::BeginLoad(const std::string& folder, size_t restore_bytes) {
  wire::Request request;
  request.mutable_begin_load()->set_folder(folder);
  request.mutable_begin_load()->set_restore_bytes(static_cast<int64_t>(restore_bytes));
  return context_.Call(request).status();
}

// One daemon may have refused a load that the others have begun.
Status Loader::AbandonIfRefused(const Status& begun) {
  if (IsRefusal(begun)) AbandonLoad().IgnoreError();
  return begun;
}

Status Loader::AbandonLoad() {
  wire::Request request;
  request.mutable_abandon_load();
  return context_.Call(request).status();
}

StatusOr<wire::ShardProgress> Loader::RefillSlots(bool take_over, bool average) {
  wire::Request request;
  request.mutable_refill_slots()->set_take_over(take_over);
  request.mutable_refill_slots()->set_average(average);
  auto reply = context_.Call(request);
  RETURN_IF_ERROR(exchange_.AgreeAll(Fatal(reply.status())));
  return std::move(*reply->mutable_progress());
}

}  // namespace offloadd
