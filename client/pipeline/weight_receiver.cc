#include "client/pipeline/weight_receiver.h"

#include <algorithm>
#include <map>
#include <utility>

namespace offloadd {
namespace {

constexpr char kUnpacked[] = "a layer's weights to be unpacked";

}  // namespace

WeightReceiver::WeightReceiver(const Setup& setup)
    : context_(setup.context),
      plan_(setup.plan),
      staging_(setup.staging),
      scanner_(setup.scanner) {}

void WeightReceiver::Start(Flags updated, bool ready) {
  updated_ = std::move(updated);
  unpacked_ = 0;
  segments_ready_ = ready ? plan_.segment_count() : 0;
  update_seconds_ = 0;
  started_ = Clock::now();
  for (int64_t bucket = 0; bucket < std::ssize(plan_.buckets()); ++bucket) {
    if (std::ranges::any_of(plan_.buckets()[bucket].pieces,
                            [&](int64_t p) { return IsUpdated(p); })) {
      queue_.push_back(bucket);
    }
  }
  tasks_.assign(queue_.size(), 0);
  PostFirstTasks();
}

Status WeightReceiver::Fetch(size_t position) {
  const Bucket& bucket = plan_.buckets()[queue_[position]];
  const int index = BufferAt(position);
  const JobContext::Buffer& buffer = context_.buffer(index);
  const std::vector<Run> runs = plan_.Runs(bucket, [&](int64_t piece) { return IsUpdated(piece); });

  // The last bucket waits for the whole update, to learn how long that took.
  int64_t needed = runs.empty() ? 0 : runs.back().end_segment;
  if (position + 1 == queue_.size()) needed = plan_.segment_count();
  if (segments_ready_ < needed) {
    const auto span = context_.WorkerSpan("await update", queue_[position]);
    wire::Request request;
    wire::Reply reply;
    request.mutable_await()->set_end(needed);
    RETURN_IF_ERROR(context_.transport().Call(request, reply));
    segments_ready_ = reply.segments_ready();
    update_seconds_ = reply.update_seconds();
    if (update_seconds_ > 0)
      context_.trace().Add(Trace::Lane::kDaemon, "update", -1, started_, update_seconds_);
  }

  if (position >= kBuffers) {
    RETURN_IF_ERROR(
        context_.WorkerAwaitEvent(buffer.done, "a buffer's last weights to be unpacked"));
    unpacked_ = position - kBuffers + 1;
  }
  char* window = context_.transport().Window(bucket.slice, index);
  for (const Run& run : runs) {
    RETURN_IF_ERROR(context_.transport().Download(run.slots, window + run.window_offset));
    RETURN_IF_ERROR(staging_.CopyFromWindow(run, index, window));
  }
  return context_.device().Record(buffer.handoff.get(), context_.copy_stream());
}

Status WeightReceiver::WaitForFetch(size_t position) {
  return context_.device().WaitOnStream(context_.work_stream(),
                                        context_.buffer(BufferAt(position)).handoff.get(),
                                        "weights to reach the device");
}

Status WeightReceiver::Unpack(size_t position) {
  const Bucket& bucket = plan_.buckets()[queue_[position]];
  const char* from = staging_.StartOf(bucket, BufferAt(position));
  const Stream stream = context_.work_stream();
  std::map<DType, std::vector<Move>> moves;
  for (const int64_t index : bucket.pieces) {
    if (!IsUpdated(index)) continue;
    const Piece& piece = plan_.pieces()[index];
    const TensorSpec& tensor = plan_.tensor(piece.tensor);
    moves[tensor.dtype()].push_back({from + piece.bucket_offset * SizeOf(bucket.dtype),
                                     tensor.WeightsAt(piece.tensor_offset), piece.count,
                                     scanner_.Rewriting(index)});
  }
  for (const auto& [dtype, list] : moves)
    RETURN_IF_ERROR(context_.device().Run(list, bucket.dtype, dtype, stream));
  return context_.device().Record(context_.buffer(BufferAt(position)).done.get(), stream);
}

StatusOr<const Owned*> WeightReceiver::FinishTensor(int64_t tensor) {
  if (queue_.empty() || updated_[tensor] == 0 || plan_.PiecesOf(tensor).empty()) return nullptr;
  const size_t position =
      std::ranges::lower_bound(queue_, plan_.PiecesOf(tensor).back().bucket) - queue_.begin();
  RETURN_IF_ERROR(FinishThrough(position));
  // If the buffer has moved on, its event stands for a later bucket: safe, but a longer wait.
  return position < unpacked_ ? nullptr : &context_.buffer(BufferAt(position)).done;
}

Status WeightReceiver::Wait(int64_t tensor, Stream stream) {
  ASSIGN_OR_RETURN(const Owned* unpacked, FinishTensor(tensor));
  if (unpacked == nullptr) return {};
  return Fatal(context_.device().WaitOnStream(stream, unpacked->get(), kUnpacked));
}

Status WeightReceiver::Await(int64_t tensor) {
  ASSIGN_OR_RETURN(const Owned* unpacked, FinishTensor(tensor));
  if (unpacked != nullptr) RETURN_IF_ERROR(Fatal(context_.AwaitEvent(*unpacked, kUnpacked)));
  return Fatal(VerifyArrival());
}

Status WeightReceiver::Drain() {
  if (queue_.empty()) return {};
  const auto span = context_.TrainerSpan("wait for all");
  const size_t last = queue_.size() - 1;
  RETURN_IF_ERROR(FinishThrough(last));
  RETURN_IF_ERROR(Fatal(
      context_.AwaitEvent(context_.buffer(BufferAt(last)).done, "all weights to be unpacked")));
  RETURN_IF_ERROR(Fatal(VerifyArrival()));
  queue_.clear();
  return {};
}

}  // namespace offloadd
