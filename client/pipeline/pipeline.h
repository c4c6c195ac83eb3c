// A gradient's way to the daemon and the new weights' way back, put together for one job.
#ifndef CLIENT_PIPELINE_PIPELINE_H_
#define CLIENT_PIPELINE_PIPELINE_H_

#include <memory>

#include "client/consensus/distribution.h"
#include "client/pipeline/gradient_sender.h"
#include "client/pipeline/weight_receiver.h"
#include "client/pipeline/weight_scanner.h"

namespace offloadd {

// There are two kinds. In a collective pipeline each bucket has a slice on every data-parallel
// rank, so all ranks must handle the buckets in one order, and no other collective may come between
// those of a pass. In a local one, which serves a single rank or presharded tensors, a rank's
// buckets are its own. NewPipeline chooses, and nothing else needs to know.
//
// It owns the sender and the receiver, and borrows what it is made from. One thread at a time. A
// refusal changes nothing, and after any other failure no call may follow.
class Pipeline {
 public:
  struct Setup {
    JobContext& context;
    RankExchange& exchange;
    const Distribution& distribution;
    const Plan& plan;
    WeightScanner& scanner;
    bool has_accumulators;
  };

  virtual ~Pipeline() = default;

  GradientSender& sender() const { return *sender_; }
  WeightReceiver& receiver() const { return *receiver_; }

  // Comes before a call that has collectives of its own, and brings back all weights. Where an open
  // pass is in that call's way, it refuses with a sentence that begins with `refusal`.
  virtual Status Settle(const char* refusal) = 0;

  // The same before a tensor's state is read. It also announces the read, if that takes other
  // ranks.
  virtual Status BeginRead() = 0;

  // Comes before a series of calls, and fails on all the ranks that they take if `mine` has on one.
  virtual Status AgreeOn(RankExchange::Intent intent, bool spans_model, const Status& mine);

 protected:
  explicit Pipeline(const Setup& setup) : context_(setup.context), exchange_(setup.exchange) {}

  JobContext& context_;
  RankExchange& exchange_;

  // The subclass sets these when it is made.
  std::unique_ptr<Staging> staging_;
  std::unique_ptr<GradientSender> sender_;
  std::unique_ptr<WeightReceiver> receiver_;
};

std::unique_ptr<Pipeline> NewPipeline(const Pipeline::Setup& setup);

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_PIPELINE_H_
