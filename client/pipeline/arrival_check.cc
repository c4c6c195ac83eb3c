#include "client/pipeline/arrival_check.h"

namespace offloadd {

Status ArrivalCheck::Start() {
  ASSIGN_OR_RETURN(marks_, context_.device().Allocate(context_.data().size() * kMarkBytes));
  const std::string mark(kMarkBytes, 1);
  return context_.CopyAndAwait(MarkOf(context_.data().rank()), mark.data(), kMarkBytes,
                               context_.work_stream());
}

Status ArrivalCheck::Queue() {
  Collective& group = context_.data();
  const Stream stream = context_.work_stream();
  for (const auto& [begin, end] : {std::pair(0, group.rank()), {group.rank() + 1, group.size()}}) {
    if (begin == end) continue;
    RETURN_IF_ERROR(context_.device().Zero(MarkOf(begin), (end - begin) * kMarkBytes, stream));
  }
  queued_ = true;
  return group.AllGather(MarkOf(0), kMarkBytes, stream);
}

Status ArrivalCheck::Verify() {
  if (!queued_) return {};
  RETURN_IF_ERROR(context_.MayBlock());
  std::string marks(context_.data().size() * kMarkBytes, 0);
  RETURN_IF_ERROR(
      context_.CopyAndAwait(marks.data(), MarkOf(0), std::ssize(marks), context_.work_stream()));
  RETURN_IF_ERROR(context_.data().Poll());
  queued_ = false;
  const size_t gap = marks.find('\0');
  return gap == std::string::npos ? Status() : NothingArrived(static_cast<int>(gap / kMarkBytes));
}

}  // namespace offloadd
