#include "client/pipeline/arrival_check.h"

namespace offloadd {

Status ArrivalCheck::Start() {
  if (!rig_.lockstep()) return {};
  ASSIGN_OR_RETURN(marks_, rig_.device().Allocate(rig_.data().size() * kMarkBytes));
  const std::string mark(kMarkBytes, 1);
  return rig_.CopyAndAwait(MarkOf(rig_.data().rank()), mark.data(), kMarkBytes, rig_.work_stream());
}

Status ArrivalCheck::Queue() {
  Collective& group = rig_.data();
  const Stream stream = rig_.work_stream();
  for (const auto& [begin, end] : {std::pair(0, group.rank()), {group.rank() + 1, group.size()}}) {
    if (begin == end) continue;
    RETURN_IF_ERROR(rig_.device().Zero(MarkOf(begin), (end - begin) * kMarkBytes, stream));
  }
  queued_ = true;
  return group.AllGather(MarkOf(0), kMarkBytes, stream);
}

Status ArrivalCheck::Verify() {
  if (!queued_) return {};
  RETURN_IF_ERROR(rig_.MayBlock());
  std::string marks(rig_.data().size() * kMarkBytes, 0);
  RETURN_IF_ERROR(
      rig_.CopyAndAwait(marks.data(), MarkOf(0), std::ssize(marks), rig_.work_stream()));
  RETURN_IF_ERROR(rig_.data().Poll());
  queued_ = false;
  const size_t gap = marks.find('\0');
  return gap == std::string::npos ? Status() : NothingArrived(static_cast<int>(gap / kMarkBytes));
}

}  // namespace offloadd
