#include "client/job/state_access.h"

#include <algorithm>

#include "proto/limits.h"

namespace offloadd {

Status StateAccess::ReadShare(const Piece& piece, wire::State state, char* to) {
  constexpr int64_t kStride = kMaxPieceBytes / sizeof(float);
  const int64_t count = plan_.MyShareOf(piece).count;
  std::vector<wire::Request> requests;
  for (int64_t at = 0; at < count; at += kStride) {
    wire::Read& read = *requests.emplace_back().mutable_read();
    read.set_state(state);
    read.set_segment(piece.segment);
    read.set_offset(at);
    read.set_count(std::min(kStride, count - at));
  }
  return rig_.transport().session().CallAhead(
      requests, [&](size_t index, const wire::Reply& reply) {
        return CopyData(reply, requests[index].read().count() * 4, to + index * kMaxPieceBytes);
      });
}

Status StateAccess::Read(int64_t tensor, wire::State state, float* values) {
  RETURN_IF_ERROR(rig_.AwaitCourier());
  Collective& group = rig_.buckets();
  std::string mine;
  for (const Piece& piece : plan_.PiecesOf(tensor)) {
    RETURN_IF_ERROR(rig_.CheckCancelled());
    float* const first = values + piece.tensor_offset;
    if (group.size() == 1) {
      RETURN_IF_ERROR(ReadShare(piece, state, reinterpret_cast<char*>(first)));
      continue;
    }
    int64_t longest = 0;
    for (int r = 0; r < group.size(); ++r)
      longest = std::max(longest, plan_.ShareOf(piece, r).count);
    mine.resize(longest * sizeof(float));
    const Status read = ReadShare(piece, state, mine.data());
    mine.push_back(read.ok() ? 0 : 1);
    ASSIGN_OR_RETURN(const auto all, council_.GatherInBuffers(group, mine));
    for (int r = 0; r < group.size(); ++r) {
      if (all[r].back() != 0) return council_.Agree(group, read);
      const Share share = plan_.ShareOf(piece, r);
      if (share.count > 0) memcpy(first + share.offset, all[r].data(), share.count * sizeof(float));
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
