#include "client/pipeline/gradient_sender.h"

#include <algorithm>
#include <numeric>

namespace offloadd {

void Outbound::PlanGrew() {
  buckets_.resize(plan_.buckets().size());
  filled_.resize(plan_.pieces().size());
  sent_.resize(plan_.tensor_count());
  order_.resize(buckets_.size());
  std::iota(order_.rbegin(), order_.rend(), 0);
  order_learnt_ = false;
}

Status Outbound::ReserveAccumulators() {
  if (accumulating_) return {};
  wire::Request request;
  request.mutable_reserve();
  RETURN_IF_ERROR(council_.Agree(rig_.buckets(), rig_.Call(request).status()));
  accumulating_ = true;
  return {};
}

Status Outbound::BeginPass() {
  if (in_pass_) return {};
  if (rig_.lockstep()) {
    RETURN_IF_ERROR(council_.Announce(Council::Intent::kPass, passes_ > 0).status());
  }
  return JoinPass();
}

Status Outbound::JoinPass() {
  if (rig_.lockstep() && passes_ > 0) RETURN_IF_ERROR(ReserveAccumulators());
  in_pass_ = true;
  return {};
}

Status Outbound::Send(int64_t tensor, const void* grad, DType dtype, Stream stream) {
  const TensorSpec& spec = plan_.tensor(tensor);
  if (sending_.tensor != tensor) {
    if (!rig_.lockstep() && sent_[tensor] != 0) RETURN_IF_ERROR(ReserveAccumulators());
    RETURN_IF_ERROR(BeginPass());
    sent_[tensor] = 1;
    sending_ = {tensor, spec.end_piece};
  }
  RETURN_IF_ERROR(Fatal(DepartFull()));
  while (sending_.end_piece > spec.first_piece) {
    const int64_t piece = sending_.end_piece - 1;
    const int64_t offset = plan_.pieces()[piece].tensor_offset * SizeOf(dtype);
    RETURN_IF_ERROR(
        Fatal(SendPiece(piece, static_cast<const char*>(grad) + offset, dtype, stream)));
    sending_.end_piece = piece;
    RETURN_IF_ERROR(Fatal(DepartFull()));
  }
  sending_ = {};
  return {};
}

Status Outbound::SendPiece(int64_t index, const char* grad, DType dtype, Stream stream) {
  const Piece& piece = plan_.pieces()[index];
  BucketState& state = buckets_[piece.bucket];
  state.arrival = ++arrivals_;
  if (rig_.lockstep() && (state.left || filled_[index]))
    return KeepLate(index, grad, dtype, stream);
  if (filled_[index]) RETURN_IF_ERROR(Depart(piece.bucket));
  RETURN_IF_ERROR(MakeRoomFor(piece.bucket));
  RETURN_IF_ERROR(TakeBuffer(piece.bucket));
  if (rig_.skips_buffers()) RETURN_IF_ERROR(rig_.AwaitTicket(state.ticket));  // As in Depart.

  // On the caller's stream, so that the caller may free the gradient at once.
  const Move pack = {grad, PlaceOf(piece), piece.count};
  RETURN_IF_ERROR(
      rig_.device().Run({&pack, 1}, dtype, plan_.buckets()[piece.bucket].dtype, stream));
  RETURN_IF_ERROR(rig_.Order(stream, rig_.buffer(state.buffer).handoff, rig_.work_stream(),
                             "a gradient to be packed"));
  MarkFilled(index);
  return {};
}

Status Outbound::DepartFull() {
  if (!rig_.lockstep()) {
    const auto full = std::ranges::find_if(open_, [&](int64_t bucket) { return IsFull(bucket); });
    return full == open_.end() ? Status() : Depart(*full);
  }
  while (next_ < order_.size() && IsFull(order_[next_])) RETURN_IF_ERROR(DepartNext());
  return {};
}

Status Outbound::KeepLate(int64_t index, const char* grad, DType dtype, Stream stream) {
  RETURN_IF_ERROR(rig_.MayBlock());
  const int64_t count = plan_.pieces()[index].count;
  std::vector<char> copy(count * SizeOf(dtype));
  RETURN_IF_ERROR(rig_.CopyAndAwait(copy.data(), grad, std::ssize(copy), stream));
  std::vector<float>& sum = late_[index];
  sum.resize(count);
  WithType(dtype, [&]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i) sum[i] += Widen(reinterpret_cast<const T*>(copy.data())[i]);
  });
  return {};
}

// One buffer is kept back, for the bucket that must leave next or the one that is being copied.
Status Outbound::MakeRoomFor(int64_t bucket) {
  while (buckets_[bucket].buffer < 0 && open_.size() >= kBuffers - 1) {
    if (!rig_.lockstep()) return Depart(open_.front());
    if (order_[next_] == bucket) break;
    RETURN_IF_ERROR(DepartNext());
  }
  return {};
}

Status Outbound::TakeBuffer(int64_t bucket) {
  if (buckets_[bucket].buffer >= 0) return {};
  constexpr Courier::Ticket kOpen = INT64_MAX;
  auto* const oldest = std::ranges::min_element(buffer_tickets_);
  RETURN_IF_ERROR(rig_.AwaitTicket(*oldest));
  *oldest = kOpen;
  buckets_[bucket].buffer = static_cast<int>(oldest - buffer_tickets_.begin());
  open_.push_back(bucket);
  return {};
}

char* Outbound::PlaceOf(const Piece& piece) {
  const Bucket& bucket = plan_.buckets()[piece.bucket];
  const int buffer = buckets_[piece.bucket].buffer;
  char* start = rig_.skips_buffers() ? rig_.transport().Window(bucket.slice, buffer)
                                     : rig_.buffer(buffer).data;
  return start + piece.bucket_offset * SizeOf(bucket.dtype);
}

void Outbound::MarkFilled(int64_t piece) {
  filled_[piece] = true;
  ++buckets_[plan_.pieces()[piece].bucket].filled;
}

bool Outbound::IsFull(int64_t bucket) const {
  return buckets_[bucket].filled == plan_.buckets()[bucket].pieces.size();
}

Status Outbound::ZeroMissing(int64_t bucket) {
  const std::vector<int64_t>& pieces = plan_.buckets()[bucket].pieces;
  const int64_t size = SizeOf(plan_.buckets()[bucket].dtype);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (filled_[pieces[i]]) continue;
    char* begin = PlaceOf(plan_.pieces()[pieces[i]]);
    for (; i < pieces.size() && !filled_[pieces[i]]; ++i) MarkFilled(pieces[i]);
    const Piece& last = plan_.pieces()[pieces[i - 1]];
    RETURN_IF_ERROR(
        rig_.device().Zero(begin, PlaceOf(last) + last.count * size - begin, rig_.work_stream()));
  }
  return {};
}

Status Outbound::Depart(int64_t index) {
  const Bucket& bucket = plan_.buckets()[index];
  BucketState& state = buckets_[index];
  RETURN_IF_ERROR(TakeBuffer(index));
  Rig::Buffer& buffer = rig_.buffer(state.buffer);
  if (rig_.lockstep()) {
    RETURN_IF_ERROR(ZeroMissing(index));
    RETURN_IF_ERROR(rig_.data().ReduceScatter(buffer.data, bucket.slice_elements, bucket.dtype,
                                              rig_.work_stream()));
  }
  RETURN_IF_ERROR(
      rig_.Order(rig_.work_stream(), buffer.handoff, rig_.copy_stream(), "a bucket to be reduced"));

  // The daemon may still be reading these slots for the pass before.
  RETURN_IF_ERROR(rig_.AwaitTicket(state.ticket));
  char* window = rig_.transport().Window(bucket.slice, state.buffer);
  std::vector<Run> runs = plan_.Runs(bucket, [&](int64_t piece) -> bool { return filled_[piece]; });
  for (const Run& run : runs) {
    if (rig_.skips_buffers()) break;
    RETURN_IF_ERROR(rig_.device().Copy(window + run.window_offset, buffer.data + run.buffer_offset,
                                       run.slots.bytes, rig_.copy_stream()));
  }
  RETURN_IF_ERROR(rig_.device().Record(buffer.done.get(), rig_.copy_stream()));
  state.ticket =
      rig_.courier().Post([this, &buffer, window, index, runs = std::move(runs)]() -> Status {
        {
          const auto span = rig_.CourierSpan("await copy", index);
          RETURN_IF_ERROR(rig_.CourierAwaitEvent(buffer.done, "gradients to reach the host"));
        }
        const auto span = rig_.CourierSpan("deliver", index);
        wire::Request request;
        wire::Reply reply;
        for (const Run& run : runs) {
          RETURN_IF_ERROR(rig_.transport().Upload(run.slots, window + run.window_offset));
          request.mutable_deliver()->set_begin(run.first_segment);
          request.mutable_deliver()->set_end(run.end_segment);
          request.mutable_deliver()->set_number(++deliveries_);
          RETURN_IF_ERROR(rig_.transport().Call(request, reply));
        }
        return {};
      });

  buffer_tickets_[state.buffer] = state.ticket;
  std::erase(open_, index);
  for (const int64_t piece : bucket.pieces) filled_[piece] = false;
  state.buffer = -1;
  state.filled = 0;
  return {};
}

Status Outbound::DepartNext() {
  RETURN_IF_ERROR(rig_.MayBlock());
  const int64_t bucket = order_[next_++];
  buckets_[bucket].left = true;
  return Depart(bucket);
}

Status Outbound::EndPass() {
  RETURN_IF_ERROR(BeginPass());
  sending_ = {};
  while (rig_.lockstep() && next_ < order_.size()) RETURN_IF_ERROR(Fatal(DepartNext()));
  while (!open_.empty()) RETURN_IF_ERROR(Fatal(Depart(open_.front())));
  for (; next_ > 0; --next_) buckets_[order_[next_ - 1]].left = false;
  in_pass_ = false;
  ++passes_;
  return {};
}

Status Outbound::Flush() {
  while (true) {
    if (in_pass_) RETURN_IF_ERROR(EndPass());
    ASSIGN_OR_RETURN(const bool more, council_.Announce(Council::Intent::kStep, passes_ > 0));
    if (!more) return LearnOrder();
    RETURN_IF_ERROR(JoinPass());
  }
}

Status Outbound::Discard(int64_t begin_tensor, int64_t end_tensor) {
  if (in_pass_) RETURN_IF_ERROR(EndPass());
  if (passes_ == 0) return {};
  wire::Request request;
  request.mutable_discard()->set_begin(begin_tensor);
  request.mutable_discard()->set_end(end_tensor);
  RETURN_IF_ERROR(rig_.Call(request).status());
  std::fill(sent_.begin() + begin_tensor, sent_.begin() + end_tensor, 0);
  std::erase_if(late_,
                [&](const auto& entry) { return sent_[plan_.pieces()[entry.first].tensor] == 0; });
  history_ = history_ * 1'000'003 + begin_tensor + 1;
  if (end_tensor - begin_tensor == plan_.tensor_count()) history_ = passes_ = 0;
  return {};
}

Flags Outbound::LateBuckets() const {
  Flags late(buckets_.size(), 0);
  for (const auto& [piece, sum] : late_) late[plan_.pieces()[piece].bucket] = 1;
  return late;
}

Status Outbound::SendLate(const Flags& buckets) {
  RETURN_IF_ERROR(ReserveAccumulators());
  return Fatal(DepartLate(buckets));
}

Status Outbound::DepartLate(const Flags& buckets) {
  for (const int64_t index : order_) {
    if (buckets[index] == 0) continue;
    const Bucket& bucket = plan_.buckets()[index];
    RETURN_IF_ERROR(TakeBuffer(index));
    for (const int64_t piece : bucket.pieces) {
      const auto node = late_.extract(piece);
      if (node.empty()) continue;
      const std::vector<float>& sum = node.mapped();
      std::vector<char> narrowed(sum.size() * SizeOf(bucket.dtype));
      MoveOnHost({sum.data(), narrowed.data(), std::ssize(sum)}, DType::kFloat32, bucket.dtype);
      RETURN_IF_ERROR(rig_.CopyAndAwait(PlaceOf(plan_.pieces()[piece]), narrowed.data(),
                                        std::ssize(narrowed), rig_.work_stream()));
      MarkFilled(piece);
    }
    RETURN_IF_ERROR(Depart(index));
  }
  return {};
}

void Outbound::StepCommitted() {
  std::ranges::fill(sent_, 0);
  history_ = passes_ = 0;
}

void Outbound::SuggestOrder(std::vector<int64_t> order) {
  std::vector<int64_t> sorted = order;
  std::ranges::sort(sorted);
  for (int64_t i = 0; i < std::ssize(sorted); ++i) {
    if (sorted[i] != i) return;
  }
  if (order.size() == order_.size()) order_ = std::move(order);
}

Status Outbound::LearnOrder() {
  if (order_learnt_ || !rig_.lockstep()) return {};
  std::string mine;
  for (const BucketState& state : buckets_) AppendBytes(mine, state.arrival);
  ASSIGN_OR_RETURN(const auto all, council_.Gather(rig_.data(), mine));
  // The first rank that had a gradient for a bucket places it. One that none had goes last.
  std::vector<int64_t> arrival(buckets_.size(), INT64_MAX);
  for (std::string_view theirs : all) {
    for (int64_t& when : arrival) {
      const auto seen = TakeBytes<int64_t>(theirs);
      if (seen > 0 && when == INT64_MAX) when = seen;
    }
  }
  std::ranges::stable_sort(order_, {}, [&](int64_t bucket) { return arrival[bucket]; });
  order_learnt_ = true;
  return {};
}

}  // namespace offloadd
