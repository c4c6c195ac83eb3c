#include "client/job/write_batch.h"

#include <algorithm>
#include <utility>

#include "proto/limits.h"

namespace offloadd {

Status ForEachWriteRange(const Plan& plan, int64_t tensor,
                         absl::FunctionRef<Status(const WriteRange&)> visit) {
  constexpr int64_t kMostElements = kMaxPieceBytes / sizeof(float);
  for (const Piece& piece : plan.PiecesOf(tensor)) {
    const Share mine = plan.MyShareOf(piece);
    for (int64_t at = 0; at < mine.count; at += kMostElements) {
      RETURN_IF_ERROR(visit({piece.segment, at, piece.tensor_offset + mine.offset + at,
                             std::min(kMostElements, mine.count - at)}));
    }
  }
  return {};
}

StatusOr<char*> WriteBatch::Add(const WriteRange& range, wire::State state, DType dtype,
                                bool merge) {
  const int64_t bytes = range.count * SizeOf(dtype);
  wire::Writes& writes = *request_.mutable_writes();
  if (bytes_ + bytes > kMaxBatchBytes || writes.writes_size() == kMaxBatchWrites) {
    RETURN_IF_ERROR(Flush());
  }
  bytes_ += bytes;
  wire::Write& write = *writes.add_writes();
  write.set_segment(range.segment);
  write.set_state(state);
  write.set_offset(range.offset);
  write.set_dtype(static_cast<int>(dtype));
  write.set_merge(merge);
  write.mutable_data()->resize(bytes);
  return write.mutable_data()->data();
}

Status WriteBatch::AddWeights(const Plan& plan, int64_t tensor, bool merge) {
  const TensorSpec& spec = plan.tensor(tensor);
  return ForEachWriteRange(plan, tensor, [&](const WriteRange& range) -> Status {
    ASSIGN_OR_RETURN(char* to, Add(range, wire::STATE_MASTER, spec.dtype(), merge));
    return context_.CopyAndAwait(to, spec.WeightsAt(range.element),
                                 range.count * SizeOf(spec.dtype()), context_.work_stream());
  });
}

Status WriteBatch::Flush() {
  if (std::exchange(bytes_, 0) == 0) return {};
  ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request_));
  replaced_ += reply.replaced();
  // Clearing keeps the buffers, which is quick, but thousands of them must not all grow.
  auto& writes = *request_.mutable_writes()->mutable_writes();
  if (writes.size() > 16) writes.DeleteSubrange(16, writes.size() - 16);
  writes.Clear();
  return {};
}

}  // namespace offloadd
