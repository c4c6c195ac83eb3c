#include "client/job/background_save.h"

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "base/text.h"

namespace offloadd {
namespace {

std::vector<Slice> SlicesOf(const wire::Add& shard) {
  std::vector<Slice> slices;
  for (const wire::Segment& segment : shard.segments()) {
    const std::string& name = shard.tensors(static_cast<int>(segment.tensor())).name();
    if (slices.empty() || slices.back().name != name || slices.back().end != segment.offset()) {
      slices.push_back({name,
                        segment.offset(),
                        segment.offset(),
                        {segment.ranges().begin(), segment.ranges().end()}});
    }
    slices.back().end += segment.count();
  }
  return slices;
}

Status WritePart(ShardReader reader, CheckpointWriter& writer, wire::Prepare settings) {
  Manifest part = {.steps = reader.progress().steps(),
                   .skipped_steps = reader.progress().skipped_steps()};
  Stage& stage = part.stages.emplace_back();
  stage.rule = &RuleOf(reader.progress().open());
  const StateSchema schema = stage.rule->schema;
  wire::Add shard;
  RETURN_IF_ERROR(reader.Describe(shard, stage.tensor_steps));
  const std::vector<Slice> slices = SlicesOf(shard);
  part.may_have_ranges = std::ranges::any_of(slices, [](auto& s) { return !s.ranges.empty(); });
  RETURN_IF_ERROR(writer.StartFiles(slices, schema));
  while (true) {
    ASSIGN_OR_RETURN(const std::string_view values, reader.NextPlanes(*stage.rule));
    if (values.empty()) break;
    const int64_t count = std::ssize(values) / schema.element_bytes();
    for (int plane = 0; plane < schema.size(); ++plane) {
      RETURN_IF_ERROR(writer.Append(
          plane, values.substr(schema.BytesBefore(plane) * count, schema.BytesIn(plane) * count)));
    }
  }
  if (reader.progress().open().rank() == 0) {
    for (wire::Tensor& tensor : *shard.mutable_tensors())
      stage.tensors.push_back(std::move(tensor));
  }
  reader = {};
  const std::string extra = std::move(*settings.mutable_extra());
  stage.settings = std::move(settings);
  return writer.FinishFiles(std::move(part), extra);
}

}  // namespace

Status SaveFailure(const std::string& folder, const Status& why) {
  if (why.ok() || why.code() == kFileError || absl::IsAborted(why)) return why;
  return Error(kFileError, "the save to ", Quoted(folder), " failed: ", why.message());
}

BackgroundSave::BackgroundSave(ShardReader reader, std::unique_ptr<CheckpointWriter> writer,
                               wire::Prepare settings, std::string folder)
    : writer_(std::move(writer)) {
  result_ = std::async(std::launch::async, &BackgroundSave::Run, this, std::move(reader),
                       std::ref(*writer_), std::move(settings), std::move(folder));
}

Status BackgroundSave::Run(ShardReader reader, CheckpointWriter& writer, wire::Prepare settings,
                           const std::string& folder) {
  Status status;
  try {
    status = SaveFailure(folder, WritePart(std::move(reader), writer, std::move(settings)));
    status = writer.Conclude(status);
  } catch (const std::exception& error) {
    status = SaveFailure(folder, absl::InternalError(error.what()));
  }
  const absl::MutexLock lock(&mutex_);
  writer_.reset();
  return status;
}

Status BackgroundSave::Wait(const WaitLimit& wait_limit) {
  const std::shared_future<Status> result = result_;
  while (result.wait_for(WaitLimit::kPollInterval) == std::future_status::timeout) {
    if (wait_limit.cancelled()) Cancel();
  }
  return result.get();
}

void BackgroundSave::Cancel() {
  const absl::MutexLock lock(&mutex_);
  if (writer_) writer_->Cancel();
}

}  // namespace offloadd
