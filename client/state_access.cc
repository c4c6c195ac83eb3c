#include "client/state_access.h"

#include <algorithm>

#include "proto/limits.h"

namespace offloadd {

Status StateAccess::Read(int64_t tensor, wire::State state, float* values) {
  constexpr int64_t kStride = kMaxPieceBytes / sizeof(float);
  Collective& group = rig_.buckets();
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

Status StateAccess::ForEachRun(int64_t tensor, Runner run) const {
  for (const Piece& piece : plan_.PiecesOf(tensor)) {
    const Share mine = plan_.MyShareOf(piece);
    for (int64_t at = 0; at < mine.count; at += WriteBatch::kMostElements) {
      RETURN_IF_ERROR(run(piece.segment, at, piece.tensor_offset + mine.offset + at,
                          std::min(WriteBatch::kMostElements, mine.count - at)));
    }
  }
  return {};
}

Status StateAccess::Write(int64_t tensor, wire::State state, const float* values) {
  WriteBatch batch(rig_);
  RETURN_IF_ERROR(ForEachRun(
      tensor, [&](int64_t segment, int64_t offset, int64_t element, int64_t count) -> Status {
        ASSIGN_OR_RETURN(char* to,
                         batch.Add(segment, state, offset, count, DType::kFloat32, false));
        memcpy(to, values + element, count * sizeof(float));
        return {};
      }));
  return batch.Flush();
}

Status StateAccess::TakeWeights(int64_t tensor, bool merge, WriteBatch& batch) {
  const TensorSpec& spec = plan_.tensor(tensor);
  return ForEachRun(
      tensor, [&](int64_t segment, int64_t offset, int64_t element, int64_t count) -> Status {
        ASSIGN_OR_RETURN(
            char* to, batch.Add(segment, wire::STATE_MASTER, offset, count, spec.dtype(), merge));
        return rig_.CopyAndAwait(to, spec.WeightsAt(element), count * SizeOf(spec.dtype()),
                                 rig_.work_stream());
      });
}

}  // namespace offloadd
