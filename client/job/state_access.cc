#include "client/job/state_access.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "client/job/write_batch.h"
#include "proto/limits.h"

namespace offloadd {

StatusOr<int64_t> StateAccess::Find(int64_t tensor, const float* values) const {
  ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(tensor));
  if (values == nullptr && !plan_.tensor(index).is_empty()) return Invalid("values is null");
  return index;
}

Status StateAccess::Read(int64_t tensor, wire::State state, float* values) {
  ASSIGN_OR_RETURN(const int64_t index, Find(tensor, values));
  RETURN_IF_ERROR(pipeline_.BeginRead());
  RETURN_IF_ERROR(context_.AwaitWorker());
  for (const Piece& piece : plan_.PiecesOf(index)) {
    RETURN_IF_ERROR(context_.CheckCancelled());
    RETURN_IF_ERROR(GatherPiece(piece, state, values + piece.tensor_offset));
  }
  return {};
}

// The shares travel as bare arrays, since a message would copy them twice more. One byte after each
// says whether its rank has failed.
Status StateAccess::GatherPiece(const Piece& piece, wire::State state, float* to) {
  if (group_.size() == 1) return ReadShare(piece, state, reinterpret_cast<char*>(to));
  int64_t longest = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    longest = std::max(longest, plan_.ShareOf(piece, rank).count);
  }
  std::string mine(longest * sizeof(float) + 1, 0);
  const Status read = ReadShare(piece, state, mine.data());
  mine.back() = read.ok() ? 0 : 1;
  ASSIGN_OR_RETURN(const auto all, exchange_.GatherInBuffers(group_, mine));
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (all[rank].back() != 0) return exchange_.Agree(group_, read);
    const Share share = plan_.ShareOf(piece, rank);
    if (share.count > 0) memcpy(to + share.offset, all[rank].data(), share.count * sizeof(float));
  }
  return {};
}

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
  return context_.transport().session().CallAhead(
      requests, [&](size_t index, const wire::Reply& reply) {
        return CopyData(reply, requests[index].read().count() * 4, to + index * kMaxPieceBytes);
      });
}

Status StateAccess::Write(int64_t tensor, wire::State state, const float* values) {
  ASSIGN_OR_RETURN(const int64_t index, Find(tensor, values));
  RETURN_IF_ERROR(pipeline_.receiver().Drain());
  edits_.StateWritten(index, state);
  WriteBatch batch(context_);
  const auto add = [&](const WriteRange& range) -> Status {
    ASSIGN_OR_RETURN(char* to, batch.Add(range, state, DType::kFloat32));
    memcpy(to, values + range.element, range.count * sizeof(float));
    return {};
  };
  RETURN_IF_ERROR(Fatal(ForEachWriteRange(plan_, index, add)));
  return Fatal(batch.Flush());
}

}  // namespace offloadd
