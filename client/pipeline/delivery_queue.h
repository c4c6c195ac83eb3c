#ifndef CLIENT_PIPELINE_DELIVERY_QUEUE_H_
#define CLIENT_PIPELINE_DELIVERY_QUEUE_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"

namespace offloadd {

// Has the worker tell the daemon of gradients, once they have reached the host. If the daemon has
// fallen behind, neighbouring buckets share a request, since its threads stand still between two.
//
// It is used on the trainer's thread.
class DeliveryQueue {
 public:
  // The most buckets in a request. A later pass may be waiting for the slots of the first.
  static constexpr int64_t kMostJoined = 4;

  struct Delivery {
    int64_t bucket;
    Owned copied;  // An event for the end of its copy to the host.
    const char* window;
    std::vector<Run> runs;  // With none, the task only waits for the copy.
    wire::Deliver::Source source;
    bool last;
  };

  explicit DeliveryQueue(JobContext& context) : context_(context) {}

  // When the task is over, the daemon has taken the gradient.
  BackgroundWorker::TaskId Post(Delivery delivery);

  // Says that another kind of request will follow those that have been posted, without a pause.
  void NoteRequestFollows();

  // Whether there is more for the daemon to take than one request will carry.
  bool IsBehind() const;

  // Delivery numbers go on from those of an earlier trainer. The worker must be idle.
  void set_last_number(int64_t last) { last_number_ = last; }

 private:
  struct Waiting {
    Delivery delivery;
    BackgroundWorker::TaskId task;
  };

  // On the worker's thread.
  Status DeliverThrough(int64_t position);
  StatusOr<bool> JoinNeighbours(Waiting& first);
  Status Request(const Delivery& delivery, bool more_follow);

  JobContext& context_;
  int64_t posted_ = 0;                   // It counts the deliveries that have runs.
  int64_t taken_ = 0, last_number_ = 0;  // The worker's.

  mutable absl::Mutex mutex_;
  std::deque<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);  // A bucket has at most two.
  bool request_follows_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_DELIVERY_QUEUE_H_
