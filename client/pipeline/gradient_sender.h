// Gradients on their way to the daemon: pack, reduce-scatter, copy to the host, deliver.
#ifndef CLIENT_PIPELINE_GRADIENT_SENDER_H_
#define CLIENT_PIPELINE_GRADIENT_SENDER_H_

#include <deque>
#include <map>

#include "client/consensus/rank_exchange.h"
#include "client/runtime/plan.h"

namespace offloadd {

// In lockstep every bucket leaves once in each pass, in an order that all ranks share, with zeros
// for what has not come. A gradient that misses its bucket is "late": it is summed on the host and
// goes in an extra round before the vote. A lone rank sends any part of any bucket at any time.
class Outbound {
 public:
  Outbound(Rig& rig, Council& council, const Plan& plan, bool accumulating)
      : rig_(rig), council_(council), plan_(plan), accumulating_(accumulating) {}

  // Call after the plan has grown, between passes.
  void PlanGrew();

  // The buffers must be free of returning weights. A Send that Rig::RunBriefly has stopped goes on
  // when it is called again.
  Status Send(int64_t tensor, const void* grad, DType dtype, Stream stream);
  Status EndPass();
  Status Discard(int64_t begin_tensor, int64_t end_tensor);
  bool in_pass() const { return in_pass_; }

  // Ends this rank's last pass, and sends zeros in those that other ranks still make. Collective.
  Status Flush();

  const Flags& sent() const { return sent_; }
  Flags LateBuckets() const;

  // Must be equal on all ranks, or their slots do not hold the same things.
  uint64_t history() const { return history_; }

  // The extra round, for the buckets that are late on any rank. Collective.
  Status SendLate(const Flags& buckets);

  void StepCommitted();

  // The order in which buckets leave. It decides which gradients are late, and so the last bits of
  // their sums. Flush learns it in the first step with a plan, and a restored job starts from it.
  const std::vector<int64_t>& order() const { return order_; }
  void SuggestOrder(std::vector<int64_t> order);

  // Delivery numbers go on from those of an earlier trainer.
  void set_deliveries(int64_t last) { deliveries_ = last; }

 private:
  struct BucketState {
    int buffer = -1;
    size_t filled = 0;
    bool left = false;           // In this pass.
    Courier::Ticket ticket = 0;  // Its last delivery.
    int64_t arrival = 0;         // When a gradient for it last came.
  };

  Status BeginPass();
  Status JoinPass();
  Status LearnOrder();
  Status ReserveAccumulators();
  Status SendPiece(int64_t index, const char* grad, DType dtype, Stream stream);
  Status KeepLate(int64_t index, const char* grad, DType dtype, Stream stream);
  Status MakeRoomFor(int64_t bucket);
  Status TakeBuffer(int64_t bucket);
  char* PlaceOf(const Piece& piece);
  void MarkFilled(int64_t piece);
  bool IsFull(int64_t bucket) const;
  Status ZeroMissing(int64_t bucket);
  Status Depart(int64_t bucket);
  Status DepartNext();
  Status DepartFull();
  Status DepartLate(const Flags& buckets);

  Rig& rig_;
  Council& council_;
  const Plan& plan_;
  bool accumulating_;

  std::vector<BucketState> buckets_;
  std::vector<bool> filled_;  // For each piece: it lies in a buffer.
  std::deque<int64_t> open_;  // Buckets that hold a buffer, oldest first.
  std::array<Courier::Ticket, kBuffers> buffer_tickets_ = {};
  std::vector<int64_t> order_;
  size_t next_ = 0;  // Into order_.
  bool order_learnt_ = false;
  int64_t arrivals_ = 0;
  int64_t deliveries_ = 0;  // The courier's.

  struct Sending {
    int64_t tensor = -1;
    int64_t end_piece = 0;  // Those from here on are packed.
  };
  Sending sending_;
  bool in_pass_ = false;
  int64_t passes_ = 0;  // Ended in this step.
  uint64_t history_ = 0;
  Flags sent_;
  std::map<int64_t, std::vector<float>> late_;  // By piece.
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_GRADIENT_SENDER_H_
