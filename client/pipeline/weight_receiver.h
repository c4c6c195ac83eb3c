// New weights on their way back: wait for the daemon, copy up, all-gather, unpack.
#ifndef CLIENT_PIPELINE_WEIGHT_RECEIVER_H_
#define CLIENT_PIPELINE_WEIGHT_RECEIVER_H_

#include "client/pipeline/arrival_check.h"
#include "client/pipeline/weight_scanner.h"
#include "client/runtime/plan.h"

namespace offloadd {

// Buckets come back in index order, and the n-th uses buffer n % kBuffers. The courier fetches
// ahead. In lockstep the trainer's thread finishes each bucket, since that takes a collective;
// otherwise the courier does.
class Inbound {
 public:
  Inbound(Rig& rig, const Plan& plan, WeightWatch& watch)
      : rig_(rig), plan_(plan), watch_(watch), arrival_(rig) {}
  Status Open() { return arrival_.Start(); }

  // Call after a commit, with the buffers free and the work stream behind the caller's.
  // `ready`: the slots hold the weights already, and no update is waited for.
  void Start(Flags updated, bool ready = false);

  // After a failure of one of the next three, the weights are of no one step.
  //
  // Makes later work on `stream` wait for the tensor's weights.
  Status Wait(int64_t tensor, Stream stream);

  // Returns when the tensor's weights are in place, so that any stream may use them.
  Status Await(int64_t tensor);

  // Returns when all weights are in place and the buffers are free.
  Status Drain();

  double update_seconds() const { return update_seconds_; }

 private:
  bool IsUpdated(int64_t piece) const { return updated_[plan_.pieces()[piece].tensor] != 0; }
  void PostFetch(size_t position);
  Status Fetch(size_t position);
  Status Finish(size_t position);
  Status FinishThrough(size_t position);

  // Queues the unpacking of the tensor. Returns the event that ends it, or null if it is over.
  StatusOr<const Owned*> FinishTensor(int64_t tensor);

  Rig& rig_;
  const Plan& plan_;
  WeightWatch& watch_;
  ArrivalCheck arrival_;

  Flags updated_;
  std::vector<int64_t> queue_;  // Buckets with an updated tensor. Empty once drained.
  std::vector<Courier::Ticket> tickets_;
  size_t finished_ = 0;               // Positions whose unpacking is known to be queued.
  std::atomic<size_t> unpacked_ = 0;  // Positions whose unpacking is known to be over.
  int64_t segments_ready_ = 0;        // The courier's.
  Clock::time_point started_;
  std::atomic<double> update_seconds_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_WEIGHT_RECEIVER_H_
