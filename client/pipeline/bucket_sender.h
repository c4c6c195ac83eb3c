// One bucket's way to the daemon: pack, reduce-scatter, copy to the host, deliver.
#ifndef CLIENT_PIPELINE_BUCKET_SENDER_H_
#define CLIENT_PIPELINE_BUCKET_SENDER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "client/pipeline/staging.h"

namespace offloadd {

// Hands out the buffers and moves the bytes. GradientSender decides when a bucket is sent. A bucket
// is "open" while it holds a buffer.
//
// It borrows what it is made from, and must outlive the tasks that it gives the worker. One thread
// at a time. A call that JobContext::RunBriefly has stopped may be made again. After any other
// failure nothing more may be sent.
class BucketSender {
 public:
  BucketSender(JobContext& context, const Plan& plan, const Staging& staging)
      : context_(context), plan_(plan), staging_(staging) {}

  // Call after the plan has grown, with no bucket open.
  void PlanGrew();

  // The open buckets, oldest first.
  const std::deque<int64_t>& open() const { return open_; }
  bool IsPacked(int64_t piece) const { return packed_[piece]; }
  bool IsFull(int64_t bucket) const;

  // Whether `bucket` could only open by taking the last buffer. That one is kept for the bucket
  // that must be sent next, or the one that is being copied.
  bool NeedsLastBuffer(int64_t bucket) const;

  // These open the piece's bucket if need be. Work queued on `stream` afterwards may reuse `grad`.
  Status Pack(int64_t piece, const char* grad, DType dtype, Stream stream);
  Status PackFromHost(int64_t piece, std::span<const float> values);

  // Packs zeros for what is missing, and sums the bucket over the data-parallel ranks. Collective.
  Status Reduce(int64_t bucket);

  // Has the worker deliver this rank's share of what is packed in an open bucket, and closes it.
  Status Send(int64_t bucket);

  // Delivery numbers go on from those of an earlier trainer. The worker must be idle.
  void set_deliveries(int64_t last) { deliveries_ = last; }

 private:
  struct BucketState {
    int buffer = -1;
    size_t packed_pieces = 0;
    BackgroundWorker::TaskId last_delivery = 0;
  };

  Status TakeBuffer(int64_t bucket);
  char* PlaceOf(const Piece& piece) const;
  void MarkPacked(int64_t piece);
  Status ZeroMissing(int64_t bucket);

  // On the worker's thread.
  Status Deliver(int64_t bucket, const Owned& copied, const char* window,
                 const std::vector<Run>& runs);

  JobContext& context_;
  const Plan& plan_;
  const Staging& staging_;

  std::vector<BucketState> buckets_;
  std::vector<bool> packed_;  // For each piece.
  std::deque<int64_t> open_;
  std::array<BackgroundWorker::TaskId, kBuffers> free_after_ = {};  // For each buffer.
  int64_t deliveries_ = 0;                                          // The worker's.
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_BUCKET_SENDER_H_
