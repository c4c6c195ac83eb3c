#include "client/pipeline/bucket_sender.h"

#include <algorithm>
#include <utility>

namespace offloadd {

void BucketSender::PlanGrew() {
  buckets_.resize(plan_.buckets().size());
  packed_.resize(plan_.pieces().size());
}

bool BucketSender::IsFull(int64_t bucket) const {
  return buckets_[bucket].packed_pieces == plan_.buckets()[bucket].pieces.size();
}

bool BucketSender::NeedsLastBuffer(int64_t bucket) const {
  return buckets_[bucket].buffer < 0 && open_.size() >= kBuffers - 1;
}

Status BucketSender::TakeBuffer(int64_t bucket) {
  if (buckets_[bucket].buffer >= 0) return {};
  constexpr BackgroundWorker::TaskId kHeld = INT64_MAX;
  auto* const oldest = std::ranges::min_element(free_after_);
  RETURN_IF_ERROR(context_.AwaitTask(*oldest));
  *oldest = kHeld;
  buckets_[bucket].buffer = static_cast<int>(oldest - free_after_.begin());
  open_.push_back(bucket);
  return {};
}

char* BucketSender::PlaceOf(const Piece& piece) const {
  const Bucket& bucket = plan_.buckets()[piece.bucket];
  return staging_.StartOf(bucket, buckets_[piece.bucket].buffer) +
         piece.bucket_offset * SizeOf(bucket.dtype);
}

void BucketSender::MarkPacked(int64_t piece) {
  packed_[piece] = true;
  ++buckets_[plan_.pieces()[piece].bucket].packed_pieces;
}

Status BucketSender::Pack(int64_t index, const char* grad, DType dtype, Stream stream) {
  const Piece& piece = plan_.pieces()[index];
  const BucketState& state = buckets_[piece.bucket];
  RETURN_IF_ERROR(TakeBuffer(piece.bucket));
  RETURN_IF_ERROR(staging_.AwaitPackable(state.last_delivery));

  // On the caller's stream, so that the caller may free the gradient at once.
  const Move pack = {grad, PlaceOf(piece), piece.count};
  RETURN_IF_ERROR(
      context_.device().Run({&pack, 1}, dtype, plan_.buckets()[piece.bucket].dtype, stream));
  RETURN_IF_ERROR(context_.Order(stream, context_.buffer(state.buffer).handoff,
                                 context_.work_stream(), "a gradient to be packed"));
  MarkPacked(index);
  return {};
}

Status BucketSender::PackFromHost(int64_t index, std::span<const float> values) {
  const Piece& piece = plan_.pieces()[index];
  const DType dtype = plan_.buckets()[piece.bucket].dtype;
  RETURN_IF_ERROR(TakeBuffer(piece.bucket));
  RETURN_IF_ERROR(staging_.AwaitPackable(buckets_[piece.bucket].last_delivery));
  std::vector<char> narrowed(values.size() * SizeOf(dtype));
  MoveOnHost({values.data(), narrowed.data(), std::ssize(values)}, DType::kFloat32, dtype);
  RETURN_IF_ERROR(context_.CopyAndAwait(PlaceOf(piece), narrowed.data(), std::ssize(narrowed),
                                        context_.work_stream()));
  MarkPacked(index);
  return {};
}

Status BucketSender::ZeroMissing(int64_t bucket) {
  const std::vector<int64_t>& pieces = plan_.buckets()[bucket].pieces;
  const int64_t size = SizeOf(plan_.buckets()[bucket].dtype);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (packed_[pieces[i]]) continue;
    char* begin = PlaceOf(plan_.pieces()[pieces[i]]);
    for (; i < pieces.size() && !packed_[pieces[i]]; ++i) MarkPacked(pieces[i]);
    const Piece& last = plan_.pieces()[pieces[i - 1]];
    const char* end = PlaceOf(last) + last.count * size;
    RETURN_IF_ERROR(context_.device().Zero(begin, end - begin, context_.work_stream()));
  }
  return {};
}

Status BucketSender::Reduce(int64_t index) {
  const Bucket& bucket = plan_.buckets()[index];
  RETURN_IF_ERROR(TakeBuffer(index));
  RETURN_IF_ERROR(ZeroMissing(index));
  return context_.data().ReduceScatter(staging_.StartOf(bucket, buckets_[index].buffer),
                                       bucket.slice_elements, bucket.dtype, context_.work_stream());
}

Status BucketSender::Send(int64_t index) {
  const Bucket& bucket = plan_.buckets()[index];
  BucketState& state = buckets_[index];
  const JobContext::Buffer& buffer = context_.buffer(state.buffer);
  RETURN_IF_ERROR(context_.Order(context_.work_stream(), buffer.handoff, context_.copy_stream(),
                                 "a bucket to be reduced"));

  // The daemon may still be reading these slots for the pass before.
  RETURN_IF_ERROR(context_.AwaitTask(state.last_delivery));
  char* window = context_.transport().Window(bucket.slice, state.buffer);
  std::vector<Run> runs = plan_.Runs(bucket, [&](int64_t piece) { return IsPacked(piece); });
  for (const Run& run : runs) RETURN_IF_ERROR(staging_.CopyToWindow(run, state.buffer, window));
  RETURN_IF_ERROR(context_.device().Record(buffer.done.get(), context_.copy_stream()));
  const BackgroundWorker::TaskId delivery =
      context_.worker().Post([this, index, &buffer, window, runs = std::move(runs)] {
        return Deliver(index, buffer.done, window, runs);
      });

  free_after_[state.buffer] = delivery;
  std::erase(open_, index);
  for (const int64_t piece : bucket.pieces) packed_[piece] = false;
  state = {.last_delivery = delivery};
  return {};
}

Status BucketSender::Deliver(int64_t bucket, const Owned& copied, const char* window,
                             const std::vector<Run>& runs) {
  {
    const auto span = context_.WorkerSpan("await copy", bucket);
    RETURN_IF_ERROR(context_.WorkerAwaitEvent(copied, "gradients to reach the host"));
  }
  const auto span = context_.WorkerSpan("deliver", bucket);
  wire::Request request;
  wire::Reply reply;
  for (const Run& run : runs) {
    RETURN_IF_ERROR(context_.transport().Upload(run.slots, window + run.window_offset));
    request.mutable_deliver()->set_begin(run.first_segment);
    request.mutable_deliver()->set_end(run.end_segment);
    request.mutable_deliver()->set_number(++deliveries_);
    RETURN_IF_ERROR(context_.transport().Call(request, reply));
  }
  return {};
}

}  // namespace offloadd
