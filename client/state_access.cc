#include "client/state_access.h"

#include <algorithm>

#include "proto/limits.h"

namespace offloadd {

Status StateAccess::Read(int64_t tensor, wire::State state, float* values) {
  constexpr int64_t kStride = kMaxPieceBytes / sizeof(float);
  Collective& group = rig_.data();
  wire::Request request;
  wire::Read& read = *request.mutable_read();
  read.set_state(state);
  for (const Piece& piece : plan_.PiecesOf(tensor)) {
    int64_t longest = 0;
    for (int r = 0; r < group.size(); ++r)
      longest = std::max(longest, plan_.ShareOf(piece, r).count);
    for (int64_t at = 0; at < longest; at += kStride) {
      const auto count_of = [&](int rank) {
        return std::clamp<int64_t>(plan_.ShareOf(piece, rank).count - at, 0, kStride);
      };
      wire::Reply reply;
      if (count_of(group.rank()) > 0) {
        read.set_segment(piece.segment);
        read.set_offset(at);
        read.set_count(count_of(group.rank()));
        ASSIGN_OR_RETURN(reply, rig_.Call(request));
      }
      reply.mutable_data()->resize(std::min(kStride, longest - at) * sizeof(float));
      ASSIGN_OR_RETURN(const auto all, council_.Gather(group, reply.data()));
      for (int r = 0; r < group.size(); ++r) {
        if (count_of(r) == 0) continue;
        memcpy(values + piece.tensor_offset + plan_.ShareOf(piece, r).offset + at, all[r].data(),
               count_of(r) * sizeof(float));
      }
    }
  }
  return {};
}

StatusOr<int64_t> StateAccess::WriteFrom(int64_t tensor, wire::State state, DType dtype, bool merge,
                                         Source source) {
  const int64_t stride = kMaxPieceBytes / SizeOf(dtype);
  wire::Request request;
  wire::Write& write = *request.mutable_write();
  write.set_state(state);
  write.set_dtype(static_cast<int>(dtype));
  write.set_merge(merge);
  int64_t replaced = 0;
  for (const Piece& piece : plan_.PiecesOf(tensor)) {
    const Share mine = plan_.MyShareOf(piece);
    for (int64_t at = 0; at < mine.count; at += stride) {
      const int64_t bytes = std::min(stride, mine.count - at) * SizeOf(dtype);
      write.set_segment(piece.segment);
      write.set_offset(at);
      write.mutable_data()->resize(bytes);
      RETURN_IF_ERROR(
          source(write.mutable_data()->data(), piece.tensor_offset + mine.offset + at, bytes));
      ASSIGN_OR_RETURN(const wire::Reply reply, rig_.Call(request));
      replaced += reply.replaced();
    }
  }
  return replaced;
}

Status StateAccess::Write(int64_t tensor, wire::State state, const float* values) {
  return WriteFrom(tensor, state, DType::kFloat32, false,
                   [&](char* to, int64_t element, int64_t bytes) {
                     memcpy(to, values + element, bytes);
                     return Status();
                   })
      .status();
}

StatusOr<int64_t> StateAccess::TakeWeights(int64_t tensor, bool merge) {
  const TensorSpec& spec = plan_.tensor(tensor);
  return WriteFrom(tensor, wire::STATE_MASTER, spec.dtype(), merge,
                   [&](char* to, int64_t element, int64_t bytes) {
                     return rig_.CopyAndAwait(to, spec.WeightsAt(element), bytes,
                                              rig_.work_stream());
                   });
}

}  // namespace offloadd
