// The backward passes of a step, and when each bucket of gradients is sent.
#ifndef CLIENT_PIPELINE_GRADIENT_SENDER_H_
#define CLIENT_PIPELINE_GRADIENT_SENDER_H_

#include <cstdint>
#include <memory>

#include "client/consensus/rank_exchange.h"
#include "client/pipeline/bucket_sender.h"

namespace offloadd {

// This class counts the passes and knows which tensors were sent. Its two subclasses, below, decide
// when a bucket goes.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and after any
// other failure nothing more may be sent.
class GradientSender {
 public:
  struct Setup {
    JobContext& context;
    RankExchange& exchange;
    const Plan& plan;
    const Staging& staging;
    bool has_accumulators;  // The daemon has admitted them with the tensors.
  };

  virtual ~GradientSender() = default;

  // Call after the plan has grown, between passes.
  virtual void PlanGrew();

  // Says how many passes this step will probably have. `may_hold`: the spare slots are lent. Both
  // lapse with Flush.
  void ExpectPasses(int64_t count, bool may_hold);

  // Those that have ended in this step. A rank that sends alone leaves out any last ones that have
  // only brought tensors which had no gradient before.
  int64_t passes() const {
    return bucket_group_.size() > 1 ? passes_ : std::min(passes_, last_repeat_ + 1);
  }
  bool in_pass() const { return in_pass_; }

  // The buffers must be free of returning weights. A Send that JobContext::RunBriefly has stopped
  // goes on when it is called again.
  Status Send(int64_t tensor, const void* grad, DType dtype, Stream stream);
  Status EndPass();
  virtual Status Discard(int64_t begin_tensor, int64_t end_tensor);

  // Inside a pass, refuses with a sentence that begins with `refusal`.
  Status CheckOutsidePass(const char* refusal) const;

  // Ends this rank's last pass, and sends zeros in those that other ranks still make. Collective.
  virtual Status Flush();

  // For each tensor, whether this rank has sent it since the last step.
  const Flags& sent() const { return sent_; }

  // Must be equal on all ranks, or their slots do not hold the same things.
  uint64_t history() const { return history_; }

  // For each bucket that the ranks share, whether this rank has a late gradient for it.
  virtual Flags LateBuckets() const = 0;

  // The extra round, for the buckets that are late on any rank. Collective.
  virtual Status SendLate(const Flags& buckets) = 0;

  void StepCommitted();

  // Adds to a step's settings what a trainer that resumes from it needs in order to send as this
  // one does. Restore takes that back.
  virtual void RecordIn(wire::Prepare& settings) const = 0;
  virtual void Restore(const wire::Prepare& settings) = 0;

  // Delivery numbers go on from those of an earlier trainer.
  void set_deliveries(int64_t last) { buckets_.set_deliveries(last); }

 protected:
  // `bucket_group` is the ranks that must all have accumulators, or none.
  GradientSender(const Setup& setup, Collective& bucket_group);

  bool has_passes() const { return passes_ > 0; }

  // Has the daemon admit the memory for summing several gradients of one tensor.
  Status ReserveAccumulators();

  JobContext& context_;
  RankExchange& exchange_;
  const Plan& plan_;
  BucketSender buckets_;

 private:
  // What may be refused comes in these three, before anything is packed. A rank that only joins the
  // others' pass does not announce it.
  virtual Status PrepareToSendAgain() = 0;
  virtual Status AnnouncePass() = 0;
  virtual Status PrepareForPass() = 0;

  virtual Status SendPiece(int64_t piece, const char* grad, DType dtype, Stream stream) = 0;
  virtual Status SendFullBuckets() = 0;
  virtual Status SendRestOfPass() = 0;

  Status BeginPass();
  Status JoinPass();

  Collective& bucket_group_;
  bool has_accumulators_;

  struct Sending {
    int64_t tensor = -1;
    int64_t end_piece = 0;  // Those from here on are packed.
  };
  Sending sending_;
  bool in_pass_ = false;
  int64_t passes_ = 0, expected_passes_ = 0;
  int64_t last_repeat_ = 0;  // The last pass, counted from zero, that sent a tensor again.
  bool may_hold_ = false;
  uint64_t history_ = 0;
  Flags sent_;
};

// For buckets that no other rank shares. It sends any part of any bucket at any time.
std::unique_ptr<GradientSender> NewLocalSender(const GradientSender::Setup& setup,
                                               Collective& this_rank);

// For buckets that are summed over the data-parallel ranks. Every bucket goes once in each pass, in
// an order that all ranks share, with zeros for what has not come. A gradient that misses its
// bucket is "late": it is summed on the host, and goes in an extra round before the vote.
std::unique_ptr<GradientSender> NewCollectiveSender(const GradientSender::Setup& setup);

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_GRADIENT_SENDER_H_
