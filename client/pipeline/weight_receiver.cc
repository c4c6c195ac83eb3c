#include "client/pipeline/weight_receiver.h"

#include <algorithm>
#include <map>

namespace offloadd {
namespace {

constexpr char kUnpacked[] = "a layer's weights to be unpacked";

}  // namespace

void Inbound::Start(Flags updated, bool ready) {
  updated_ = std::move(updated);
  finished_ = unpacked_ = 0;
  segments_ready_ = ready ? plan_.segment_count() : 0;
  update_seconds_ = 0;
  started_ = Clock::now();
  for (int64_t bucket = 0; bucket < std::ssize(plan_.buckets()); ++bucket) {
    if (std::ranges::any_of(plan_.buckets()[bucket].pieces,
                            [&](int64_t p) { return IsUpdated(p); })) {
      queue_.push_back(bucket);
    }
  }
  tickets_.assign(queue_.size(), 0);
  for (size_t i = 0; i < (rig_.lockstep() ? kBuffers : queue_.size()); ++i) PostFetch(i);
}

void Inbound::PostFetch(size_t position) {
  if (position >= queue_.size()) return;
  tickets_[position] = rig_.courier().Post([this, position]() -> Status {
    RETURN_IF_ERROR(Fetch(position));
    return rig_.lockstep() ? Status() : Finish(position);
  });
}

Status Inbound::Fetch(size_t position) {
  const Bucket& bucket = plan_.buckets()[queue_[position]];
  const int index = static_cast<int>(position % kBuffers);
  Rig::Buffer& buffer = rig_.buffer(index);
  const std::vector<Run> runs = plan_.Runs(bucket, [&](int64_t piece) { return IsUpdated(piece); });

  // The last bucket waits for the whole update, to learn how long that took.
  int64_t needed = runs.empty() ? 0 : runs.back().end_segment;
  if (position + 1 == queue_.size()) needed = plan_.segment_count();
  if (segments_ready_ < needed) {
    const auto span = rig_.CourierSpan("await update", queue_[position]);
    wire::Request request;
    wire::Reply reply;
    request.mutable_await()->set_end(needed);
    RETURN_IF_ERROR(rig_.transport().Call(request, reply));
    segments_ready_ = reply.segments_ready();
    update_seconds_ = reply.update_seconds();
    if (update_seconds_ > 0)
      rig_.trace().Add(Trace::Lane::kDaemon, "update", -1, started_, update_seconds_);
  }

  if (position >= kBuffers) {
    RETURN_IF_ERROR(rig_.CourierAwaitEvent(buffer.done, "a buffer's last weights to be unpacked"));
    unpacked_ = position - kBuffers + 1;
  }
  char* window = rig_.transport().Window(bucket.slice, index);
  for (const Run& run : runs) {
    RETURN_IF_ERROR(rig_.transport().Download(run.slots, window + run.window_offset));
    if (rig_.skips_buffers()) continue;
    RETURN_IF_ERROR(rig_.device().Copy(buffer.data + run.buffer_offset, window + run.window_offset,
                                       run.slots.bytes, rig_.copy_stream()));
  }
  return rig_.device().Record(buffer.handoff.get(), rig_.copy_stream());
}

Status Inbound::Finish(size_t position) {
  const Bucket& bucket = plan_.buckets()[queue_[position]];
  const auto span = rig_.lockstep() ? rig_.TrainerSpan("gather and unpack", queue_[position])
                                    : rig_.CourierSpan("unpack", queue_[position]);
  const int number = static_cast<int>(position % kBuffers);
  Rig::Buffer& buffer = rig_.buffer(number);
  const char* from =
      rig_.skips_buffers() ? rig_.transport().Window(bucket.slice, number) : buffer.data;
  const Stream stream = rig_.work_stream();
  RETURN_IF_ERROR(
      rig_.device().WaitOnStream(stream, buffer.handoff.get(), "weights to reach the device"));
  if (rig_.lockstep()) {
    RETURN_IF_ERROR(rig_.data().AllGather(buffer.data, bucket.slice.bytes, stream));
    // A collective on the host is over when it returns, and has said whether it failed.
    if (!rig_.device().IsHost() || position + 1 == queue_.size()) RETURN_IF_ERROR(arrival_.Queue());
  }
  std::map<DType, std::vector<Move>> moves;
  for (const int64_t index : bucket.pieces) {
    if (!IsUpdated(index)) continue;
    const Piece& piece = plan_.pieces()[index];
    const TensorSpec& tensor = plan_.tensor(piece.tensor);
    moves[tensor.dtype()].push_back({from + piece.bucket_offset * SizeOf(bucket.dtype),
                                     tensor.WeightsAt(piece.tensor_offset), piece.count,
                                     watch_.Rewriting(index)});
  }
  for (const auto& [dtype, list] : moves)
    RETURN_IF_ERROR(rig_.device().Run(list, bucket.dtype, dtype, stream));
  return rig_.device().Record(buffer.done.get(), stream);
}

Status Inbound::FinishThrough(size_t position) {
  if (!rig_.lockstep()) return rig_.AwaitTicket(tickets_[position]);
  for (; finished_ <= position; ++finished_) {
    RETURN_IF_ERROR(rig_.MayBlock());
    RETURN_IF_ERROR(rig_.AwaitTicket(tickets_[finished_]));
    RETURN_IF_ERROR(Fatal(Finish(finished_)));
    PostFetch(finished_ + kBuffers);
  }
  return {};
}

StatusOr<const Owned*> Inbound::FinishTensor(int64_t tensor) {
  if (queue_.empty() || updated_[tensor] == 0 || plan_.PiecesOf(tensor).empty()) return nullptr;
  const size_t position =
      std::ranges::lower_bound(queue_, plan_.PiecesOf(tensor).back().bucket) - queue_.begin();
  RETURN_IF_ERROR(FinishThrough(position));
  // If the buffer has moved on, its event stands for a later bucket: safe, but a longer wait.
  return position < unpacked_ ? nullptr : &rig_.buffer(static_cast<int>(position % kBuffers)).done;
}

Status Inbound::Wait(int64_t tensor, Stream stream) {
  ASSIGN_OR_RETURN(const Owned* unpacked, FinishTensor(tensor));
  if (unpacked == nullptr) return {};
  return Fatal(rig_.device().WaitOnStream(stream, unpacked->get(), kUnpacked));
}

Status Inbound::Await(int64_t tensor) {
  ASSIGN_OR_RETURN(const Owned* unpacked, FinishTensor(tensor));
  if (unpacked != nullptr) RETURN_IF_ERROR(Fatal(rig_.AwaitEvent(*unpacked, kUnpacked)));
  return Fatal(arrival_.Verify());
}

Status Inbound::Drain() {
  if (queue_.empty()) return {};
  const auto span = rig_.TrainerSpan("wait for all");
  const size_t last = queue_.size() - 1;
  RETURN_IF_ERROR(FinishThrough(last));
  RETURN_IF_ERROR(Fatal(rig_.AwaitEvent(rig_.buffer(static_cast<int>(last % kBuffers)).done,
                                        "all weights to be unpacked")));
  RETURN_IF_ERROR(Fatal(arrival_.Verify()));
  queue_.clear();
  return {};
}

}  // namespace offloadd
