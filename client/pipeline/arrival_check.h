// Finds out whether the all-gathers of weights really took place.
#ifndef CLIENT_PIPELINE_ARRIVAL_CHECK_H_
#define CLIENT_PIPELINE_ARRIVAL_CHECK_H_

#include "client/runtime/job_context.h"

namespace offloadd {

// When a peer dies, NCCL lets the stream go on and leaves the buffer as it was, so old gradients
// would pass for weights. A bucket has no room for a round number. Instead a tiny all-gather
// follows it, into cleared memory, which a rank that is gone cannot fill.
//
// It borrows the context, and owns a little device memory. One thread at a time. A failure ends the
// job.
class ArrivalCheck {
 public:
  explicit ArrivalCheck(JobContext& context) : context_(context) {}
  Status Start();

  // Queues that all-gather on the work stream, without waiting. Collective.
  Status Queue();

  // Waits for the last one that was queued. kAborted names a rank whose mark did not arrive.
  Status Verify();

 private:
  static constexpr int64_t kMarkBytes = 16;

  char* MarkOf(int rank) const { return static_cast<char*>(marks_.get()) + rank * kMarkBytes; }

  JobContext& context_;
  Owned marks_;  // On the device. This rank's own is always set.
  bool queued_ = false;
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_ARRIVAL_CHECK_H_
