// New weights on their way back: wait for the daemon, copy up, all-gather, unpack.
#ifndef CLIENT_INBOUND_H_
#define CLIENT_INBOUND_H_

#include "client/plan.h"
#include "client/weight_watch.h"

namespace offloadd {

// Buckets come back in index order, and the n-th uses buffer n % kBuffers. The courier fetches
// ahead. In lockstep the trainer's thread finishes each bucket, since that takes a collective;
// otherwise the courier does.
class Inbound {
 public:
  Inbound(Rig& rig, const Plan& plan, WeightWatch& watch) : rig_(rig), plan_(plan), watch_(watch) {}

  // Call after a commit, with the buffers free and the work stream behind the caller's.
  // `ready`: the slots hold the weights already, and no update is waited for.
  void Start(Flags updated, bool ready = false);

  Status Wait(int64_t tensor, Stream stream);

  // Returns when all weights are in place and the buffers are free.
  Status Drain();

  double update_seconds() const { return update_seconds_; }

 private:
  bool IsUpdated(int64_t piece) const { return updated_[plan_.pieces()[piece].tensor] != 0; }
  void PostFetch(size_t position);
  Status Fetch(size_t position);
  Status Finish(size_t position);
  Status FinishThrough(size_t position);

  Rig& rig_;
  const Plan& plan_;
  WeightWatch& watch_;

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

#endif  // CLIENT_INBOUND_H_
