#include "client/job/background_save.h"

#include "base/text.h"

namespace offloadd {
namespace {

std::vector<Slice> SlicesOf(const wire::Add& shard) {
  std::vector<Slice> slices;
  for (const wire::Segment& segment : shard.segments()) {
    const std::string& name = shard.tensors(static_cast<int>(segment.tensor())).name();
    if (slices.empty() || slices.back().name != name || slices.back().end != segment.offset()) {
      slices.push_back({name, segment.offset(), segment.offset()});
    }
    slices.back().end += segment.count();
  }
  return slices;
}

}  // namespace

Status SaveFailure(const std::string& folder, const Status& why) {
  if (why.ok() || why.code() == kFileError || absl::IsAborted(why)) return why;
  return Error(kFileError, "the save to ", Quoted(folder), " failed: ", why.message());
}

Saving::Saving(ShardReader reader, std::unique_ptr<CheckpointWriter> writer, wire::Prepare settings,
               std::string folder)
    : writer_(std::move(writer)) {
  auto save = [this, folder = std::move(folder)](ShardReader from, wire::Prepare with) {
    Status status;
    try {
      status = SaveFailure(folder, WritePart(std::move(from), std::move(with)));
      status = writer_->Conclude(status);
    } catch (const std::exception& error) {
      status = SaveFailure(folder, absl::InternalError(error.what()));
    }
    const std::lock_guard lock(mutex_);
    writer_.reset();
    return status;
  };
  result_ = std::async(std::launch::async, std::move(save), std::move(reader), std::move(settings));
}

Status Saving::Wait(const Patience& patience) {
  const std::shared_future<Status> result = result_;
  while (result.wait_for(Patience::kTick) == std::future_status::timeout) {
    if (patience.cancelled()) Cancel();
  }
  return result.get();
}

void Saving::Cancel() {
  const std::lock_guard lock(mutex_);
  if (writer_) writer_->Cancel();
}

Status Saving::WritePart(ShardReader reader, wire::Prepare settings) {
  Manifest part = {.steps = reader.progress().steps(),
                   .skipped_steps = reader.progress().skipped_steps()};
  Stage& stage = part.stages.emplace_back();
  stage.rule = &RuleOf(reader.progress().open().algorithm());
  const int states = stage.rule->schema.size();
  wire::Add shard;
  RETURN_IF_ERROR(reader.Describe(shard, stage.tensor_steps));
  RETURN_IF_ERROR(writer_->StartFiles(SlicesOf(shard), stage.rule->schema));
  while (true) {
    ASSIGN_OR_RETURN(const std::string_view values, reader.Next(states));
    if (values.empty()) break;
    const size_t each = values.size() / states;
    for (int state = 0; state < states; ++state) {
      RETURN_IF_ERROR(writer_->Append(state, values.substr(state * each, each)));
    }
  }
  if (reader.progress().open().rank() == 0) {
    for (wire::Tensor& tensor : *shard.mutable_tensors())
      stage.tensors.push_back(std::move(tensor));
  }
  reader = {};
  const std::string extra = std::move(*settings.mutable_extra());
  stage.settings = std::move(settings);
  return writer_->FinishFiles(std::move(part), extra);
}

}  // namespace offloadd
