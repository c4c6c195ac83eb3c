#include "client/pipeline/bucket_sender.h"

#include <algorithm>
#include <utility>

namespace offloadd {

void BucketSender::PlanGrew() {
  buckets_.resize(plan_.buckets().size());
  packed_.resize(plan_.pieces().size());
  promised_.resize(plan_.pieces().size());
}

void BucketSender::BeginPass(int64_t passes_left, bool may_hold) {
  passes_left_ = passes_left;
  may_hold_ = may_hold && !staging_.PacksInWindows();
}

void BucketSender::StepCommitted() { promised_.assign(promised_.size(), false); }

// The pass that was taken for the last was not.
Status BucketSender::WithdrawIfPromised(int64_t piece) {
  if (!promised_[piece]) return {};
  wire::Request request;
  request.mutable_withdraw();
  RETURN_IF_ERROR(context_.Call(request).status());
  promised_.assign(promised_.size(), false);
  passes_left_ = 0;
  return {};
}

bool BucketSender::IsFull(int64_t bucket) const {
  return buckets_[bucket].packed_pieces == plan_.buckets()[bucket].pieces.size();
}

bool BucketSender::NeedsLastBuffer(int64_t bucket) const {
  return buckets_[bucket].buffer < 0 && open_.size() >= kBuffers - 1;
}

Status BucketSender::TakeBuffer(int64_t bucket) {
  if (buckets_[bucket].buffer >= 0) return {};
  auto* const oldest = std::ranges::min_element(uses_, {}, &BufferUse::turn);
  if (!context_.transport().WindowsAreSlots()) {
    RETURN_IF_ERROR(context_.AwaitTask(oldest->task));
  } else if (oldest->bucket >= 0) {  // However far the daemon is behind.
    RETURN_IF_ERROR(
        context_.AwaitEvent(buckets_[oldest->bucket].copied, "a buffer's gradients to be copied"));
  }
  oldest->turn = INT64_MAX;
  buckets_[bucket].buffer = static_cast<int>(oldest - uses_.begin());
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
  RETURN_IF_ERROR(WithdrawIfPromised(index));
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
  RETURN_IF_ERROR(WithdrawIfPromised(index));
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
  for (const int64_t piece : bucket.pieces) RETURN_IF_ERROR(WithdrawIfPromised(piece));
  RETURN_IF_ERROR(TakeBuffer(index));
  RETURN_IF_ERROR(ZeroMissing(index));
  return context_.data().ReduceScatter(staging_.StartOf(bucket, buckets_[index].buffer),
                                       bucket.slice_elements, bucket.dtype, context_.work_stream());
}

// Groups of buckets take turns, so that each pass brings the daemon the same work. The step waits
// for the last pass, so that one carries two only if the daemon is short of time anyway.
bool BucketSender::ShouldHold(int64_t bucket) const {
  if (buckets_[bucket].is_held || !IsFull(bucket) || passes_left_ <= 1) return false;
  const bool has_turn = (passes_left_ + bucket / DeliveryQueue::kMostJoined) % 2 == 0;
  return has_turn && (passes_left_ > 2 || deliveries_.IsBehind());
}

Status BucketSender::Send(int64_t index) {
  const Bucket& bucket = plan_.buckets()[index];
  BucketState& state = buckets_[index];
  const JobContext::Buffer& buffer = context_.buffer(state.buffer);
  RETURN_IF_ERROR(context_.Order(context_.work_stream(), buffer.handoff, context_.copy_stream(),
                                 "a bucket to be reduced"));

  if (!state.copied) {
    ASSIGN_OR_RETURN(state.copied, context_.device().NewEvent());
  }
  // The daemon may still be reading these slots for an earlier pass.
  RETURN_IF_ERROR(context_.AwaitTask(state.last_delivery));

  if (!IsFull(index))
    DeliverHeld(index);  // Two passes go together only if they have the same pieces.
  char* spare = may_hold_ ? context_.transport().SpareWindow(bucket.slice) : nullptr;
  const bool holds = spare != nullptr && ShouldHold(index);
  char* window = holds ? spare : context_.transport().Window(bucket.slice, state.buffer);
  std::vector<Run> runs = plan_.Runs(bucket, [&](int64_t piece) { return IsPacked(piece); });
  for (const Run& run : runs) RETURN_IF_ERROR(staging_.CopyToWindow(run, state.buffer, window));
  RETURN_IF_ERROR(context_.device().Record(state.copied.get(), context_.copy_stream()));

  // A task for a held bucket too, since whoever has waited for the worker may use the buffers.
  if (holds) runs.clear();
  const auto source =
      state.is_held ? wire::Deliver::SOURCE_SPARES_THEN_SLOTS : wire::Deliver::SOURCE_SLOTS;
  const BackgroundWorker::TaskId task =
      deliveries_.Post({index, state.copied, window, std::move(runs), source, passes_left_ == 1});
  if (!holds) state.last_delivery = task;
  state.is_held = holds;
  uses_[std::exchange(state.buffer, -1)] = {++turns_, task, index};
  std::erase(open_, index);
  for (const int64_t piece : bucket.pieces) {
    if (packed_[piece] && passes_left_ == 1) promised_[piece] = true;
    packed_[piece] = false;
  }
  state.packed_pieces = 0;
  return {};
}

void BucketSender::DeliverHeld(int64_t index) {
  BucketState& state = buckets_[index];
  if (!std::exchange(state.is_held, false)) return;
  const Bucket& bucket = plan_.buckets()[index];
  state.last_delivery = deliveries_.Post(
      {index, state.copied, context_.transport().SpareWindow(bucket.slice),
       plan_.Runs(bucket, [](int64_t) { return true; }), wire::Deliver::SOURCE_SPARES, false});
}

void BucketSender::DeliverHeld() {
  for (int64_t bucket = 0; bucket < std::ssize(buckets_); ++bucket) DeliverHeld(bucket);
  deliveries_.NoteRequestFollows();
}

}  // namespace offloadd
