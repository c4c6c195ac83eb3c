// One bucket's way to the daemon: pack, reduce-scatter, copy to the host, deliver.
#ifndef CLIENT_PIPELINE_BUCKET_SENDER_H_
#define CLIENT_PIPELINE_BUCKET_SENDER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "client/pipeline/delivery_queue.h"
#include "client/pipeline/staging.h"

namespace offloadd {

// Hands out the buffers and moves the bytes. GradientSender decides when a bucket is sent. A bucket
// is "open" while it holds a buffer.
//
// In a step of several passes, a bucket may be "held": it goes to the daemon's spare slots, and is
// delivered together with the next pass's. Adding two at once spares the daemon a trip through its
// sums. Half the buckets are held in each pass, so that the daemon has as much to do in all.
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

  // `passes_left` counts this one, and is not positive if it is not known. `may_hold`: the spare
  // slots are lent.
  void BeginPass(int64_t passes_left, bool may_hold);

  // Has the worker deliver all that is held, before a request that needs every gradient.
  void DeliverHeld();

  void StepCommitted();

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
  void set_deliveries(int64_t last) { deliveries_.set_last_number(last); }

 private:
  struct BucketState {
    int buffer = -1;
    size_t packed_pieces = 0;
    BackgroundWorker::TaskId last_delivery = 0;
    bool is_held = false;
    Owned copied;  // An event for the end of its last copy to the host.
  };

  // What a buffer was last used for.
  struct BufferUse {
    int64_t turn = 0;  // It grows with each use.
    BackgroundWorker::TaskId task = 0;
    int64_t bucket = -1;
  };

  Status TakeBuffer(int64_t bucket);
  char* PlaceOf(const Piece& piece) const;
  void MarkPacked(int64_t piece);
  Status ZeroMissing(int64_t bucket);
  Status WithdrawIfPromised(int64_t piece);
  void DeliverHeld(int64_t bucket);
  bool ShouldHold(int64_t bucket) const;

  JobContext& context_;
  const Plan& plan_;
  const Staging& staging_;

  std::vector<BucketState> buckets_;
  std::vector<bool> packed_;    // For each piece.
  std::vector<bool> promised_;  // For each piece: the daemon may put weights in its slot.
  std::deque<int64_t> open_;
  std::array<BufferUse, kBuffers> uses_;
  int64_t turns_ = 0;
  int64_t passes_left_ = 0;
  bool may_hold_ = false;
  DeliveryQueue deliveries_{context_};
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_BUCKET_SENDER_H_
