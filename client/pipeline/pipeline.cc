#include "client/pipeline/pipeline.h"

namespace offloadd {
namespace {

class LocalPipeline final : public Pipeline {
 public:
  explicit LocalPipeline(const Setup& setup) : Pipeline(setup) {
    staging_ = context_.device().IsHost() ? NewWindowStaging(context_) : NewBufferStaging(context_);
    sender_ = NewLocalSender({context_, exchange_, setup.plan, *staging_, setup.has_accumulators},
                             setup.distribution.bucket_group());
    receiver_ = NewLocalReceiver({context_, setup.plan, *staging_, setup.scanner});
  }

  Status Settle(const char* /*refusal*/) override { return receiver_->Drain(); }

  // A rank reads only its own elements, so it may read alone.
  Status BeginRead() override { return receiver_->Drain(); }
  Status AgreeOn(RankExchange::Intent intent, bool spans_model, const Status& mine) override {
    if (intent == RankExchange::Intent::kRead) return mine;
    return Pipeline::AgreeOn(intent, spans_model, mine);
  }
};

class CollectivePipeline final : public Pipeline {
 public:
  explicit CollectivePipeline(const Setup& setup) : Pipeline(setup) {
    staging_ = NewBufferStaging(context_);
    sender_ =
        NewCollectiveSender({context_, exchange_, setup.plan, *staging_, setup.has_accumulators});
    receiver_ = NewCollectiveReceiver({context_, setup.plan, *staging_, setup.scanner});
  }

  Status Settle(const char* refusal) override {
    RETURN_IF_ERROR(sender_->CheckOutsidePass(refusal));
    return receiver_->Drain();
  }

  Status BeginRead() override {
    RETURN_IF_ERROR(Settle("state cannot be read"));
    return exchange_.Announce(RankExchange::Intent::kRead).status();
  }
};

}  // namespace

Status Pipeline::AgreeOn(RankExchange::Intent intent, bool spans_model, const Status& mine) {
  RETURN_IF_ERROR(Settle("this cannot be done"));
  if (spans_model) return exchange_.AnnounceAll(intent, mine);
  RETURN_IF_ERROR(exchange_.Announce(intent).status());
  return exchange_.Agree(context_.data(), mine);
}

std::unique_ptr<Pipeline> NewPipeline(const Pipeline::Setup& setup) {
  if (setup.distribution.bucket_group().size() == 1) return std::make_unique<LocalPipeline>(setup);
  return std::make_unique<CollectivePipeline>(setup);
}

}  // namespace offloadd
