// New weights on their way back: wait for the daemon, copy up, all-gather, unpack.
#ifndef CLIENT_PIPELINE_WEIGHT_RECEIVER_H_
#define CLIENT_PIPELINE_WEIGHT_RECEIVER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "client/pipeline/staging.h"
#include "client/pipeline/weight_scanner.h"

namespace offloadd {

// The buckets that have an updated tensor come back in index order. The one at position n of that
// queue uses buffer n % kBuffers. The worker fetches ahead, and the two subclasses, below, differ
// in who does the rest.
//
// It borrows what it is made from, and must outlive the tasks that it gives the worker. One thread
// at a time. After a failure the weights are of no one step, and no call may follow.
class WeightReceiver {
 public:
  struct Setup {
    JobContext& context;
    const Plan& plan;
    const Staging& staging;
    WeightScanner& scanner;
  };

  virtual ~WeightReceiver() = default;

  // Call once, after JobContext::Start.
  virtual Status Open() = 0;

  // Call after a commit, with the buffers free and the work stream behind the caller's.
  // `ready`: the slots hold the weights already, and no update is waited for.
  void Start(Flags updated, bool ready = false);

  // Makes later work on `stream` wait for the tensor's weights.
  Status Wait(int64_t tensor, Stream stream);

  // Returns when the tensor's weights are in place, so that any stream may use them.
  Status Await(int64_t tensor);

  // Returns when all weights are in place and the buffers are free.
  Status Drain();

  double update_seconds() const { return update_seconds_; }

 protected:
  explicit WeightReceiver(const Setup& setup);

  static int BufferAt(size_t position) { return static_cast<int>(position % kBuffers); }
  const std::vector<int64_t>& queue() const { return queue_; }

  // On the worker's thread. Waits for the daemon, and queues the copy of this rank's slice.
  Status Fetch(size_t position);

  // These two queue work on the work stream.
  Status WaitForFetch(size_t position);
  Status Unpack(size_t position);

  JobContext& context_;
  const Plan& plan_;
  const Staging& staging_;
  std::vector<BackgroundWorker::TaskId> tasks_;  // For each position.

 private:
  virtual void PostFirstTasks() = 0;

  // Returns when the unpacking of the buckets up to this one is queued.
  virtual Status FinishThrough(size_t position) = 0;

  // Whether the other ranks' slices of what was unpacked have really come.
  virtual Status VerifyArrival() = 0;

  bool IsUpdated(int64_t piece) const { return updated_[plan_.pieces()[piece].tensor] != 0; }

  // Queues the unpacking of the tensor. Returns the event that ends it, or null if it is over.
  StatusOr<const Owned*> FinishTensor(int64_t tensor);

  WeightScanner& scanner_;
  Flags updated_;
  std::vector<int64_t> queue_;        // Empty once drained.
  std::atomic<size_t> unpacked_ = 0;  // Positions whose unpacking is known to be over.
  int64_t segments_ready_ = 0;        // The worker's.
  Clock::time_point started_;
  std::atomic<double> update_seconds_ = 0;
};

// For buckets that no other rank shares. The worker also unpacks them.
std::unique_ptr<WeightReceiver> NewLocalReceiver(const WeightReceiver::Setup& setup);

// For buckets with a slice on each data-parallel rank. The trainer's thread gathers and unpacks
// them, since the library issues collectives only inside the trainer's calls.
std::unique_ptr<WeightReceiver> NewCollectiveReceiver(const WeightReceiver::Setup& setup);

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_WEIGHT_RECEIVER_H_
