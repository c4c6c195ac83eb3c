#include "client/pipeline/delivery_queue.h"

#include <algorithm>
#include <utility>

namespace offloadd {
namespace {

constexpr char kOnHost[] = "gradients to reach the host";

bool AreNeighbours(const DeliveryQueue::Delivery& a, const DeliveryQueue::Delivery& b) {
  if (a.source != b.source || a.last != b.last || a.runs.size() != 1 || b.runs.size() != 1)
    return false;
  return a.runs[0].first_segment == b.runs[0].end_segment ||
         a.runs[0].end_segment == b.runs[0].first_segment;
}

}  // namespace

BackgroundWorker::TaskId DeliveryQueue::Post(Delivery delivery) {
  const absl::MutexLock lock(&mutex_);
  const int64_t position = delivery.runs.empty() ? 0 : ++posted_;
  const BackgroundWorker::TaskId task =
      context_.worker().Post([this, position, bucket = delivery.bucket, copied = delivery.copied] {
        {
          const auto span = context_.WorkerSpan("await copy", bucket);
          RETURN_IF_ERROR(context_.WorkerAwaitEvent(copied, kOnHost));
        }
        return DeliverThrough(position);
      });
  if (position > 0) {
    waiting_.push_back({std::move(delivery), task});
    request_follows_ = false;
  }
  return task;
}

void DeliveryQueue::NoteRequestFollows() {
  const absl::MutexLock lock(&mutex_);
  request_follows_ = true;
}

bool DeliveryQueue::IsBehind() const {
  const absl::MutexLock lock(&mutex_);
  return std::ssize(waiting_) > kMostJoined;
}

Status DeliveryQueue::DeliverThrough(int64_t position) {
  if (position <= taken_) return {};  // It has nothing, or has gone with a neighbour.
  Waiting first;
  ASSIGN_OR_RETURN(const bool more_follow, JoinNeighbours(first));
  return Request(first.delivery, more_follow);
}

// Takes the first delivery that waits, and those that can go with it. Returns whether another
// request is ready.
StatusOr<bool> DeliveryQueue::JoinNeighbours(Waiting& first) {
  const absl::MutexLock lock(&mutex_);
  first = std::move(waiting_.front());
  const int64_t most = context_.transport().WindowsAreSlots() ? kMostJoined : 1;
  for (int64_t joined = 1;; ++joined) {
    waiting_.pop_front();
    ++taken_;
    if (waiting_.empty()) return request_follows_;
    const auto& [next, task] = waiting_.front();
    ASSIGN_OR_RETURN(const bool is_on_host, context_.device().IsDone(next.copied.get(), kOnHost));
    // None may overtake a task of another kind.
    if (!is_on_host || joined == most || task != first.task + joined ||
        !AreNeighbours(first.delivery, next))
      return is_on_host;
    Run& run = first.delivery.runs[0];
    run.first_segment = std::min(run.first_segment, next.runs[0].first_segment);
    run.end_segment = std::max(run.end_segment, next.runs[0].end_segment);
  }
}

Status DeliveryQueue::Request(const Delivery& delivery, bool more_follow) {
  const auto span = context_.WorkerSpan("deliver", delivery.bucket);
  wire::Request request;
  wire::Reply reply;
  wire::Deliver& deliver = *request.mutable_deliver();
  deliver.set_source(delivery.source);
  deliver.set_last(delivery.last);
  for (const Run& run : delivery.runs) {
    RETURN_IF_ERROR(context_.transport().Upload(run.slots, delivery.window + run.window_offset));
    deliver.set_begin(run.first_segment);
    deliver.set_end(run.end_segment);
    deliver.set_number(++last_number_);
    deliver.set_more_follow(more_follow || &run != &delivery.runs.back());
    RETURN_IF_ERROR(context_.transport().Call(request, reply));
  }
  return {};
}

}  // namespace offloadd
