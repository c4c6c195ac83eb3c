#include "client/consensus/distribution.h"

#include <algorithm>

#include "base/text.h"

namespace offloadd {
namespace {

class Replicated final : public Distribution {
 public:
  explicit Replicated(JobContext& context) : context_(context) {}

  Collective& bucket_group() const override { return context_.data(); }

  StatusOr<std::optional<Share>> PartOf(int64_t index, Share given) const override {
    if (given.offset == 0 && given.count == 0) return std::optional<Share>();
    return Invalid("tensor ", index, " is a part, but the job is not presharded");
  }

  Status CheckParts(const std::vector<TensorSpec>& /*tensors*/) override { return {}; }

  // The other ranks add zeros.
  Status CheckGradientOnSomeRanks() const override { return {}; }

 private:
  JobContext& context_;
};

// How many elements the shares cover from zero on, or -1 if they overlap or leave a gap.
int64_t ElementsCovered(std::vector<Share> shares) {
  std::erase_if(shares, [](const Share& share) { return share.count == 0; });
  std::ranges::sort(shares, {}, &Share::offset);
  int64_t end = 0;
  for (const Share& share : shares) {
    if (share.offset != end) return -1;
    end += share.count;
  }
  return end;
}

class Presharded final : public Distribution {
 public:
  Presharded(JobContext& context, RankExchange& exchange)
      : context_(context), exchange_(exchange) {}

  Collective& bucket_group() const override { return *this_rank_; }

  StatusOr<std::optional<Share>> PartOf(int64_t /*index*/, Share given) const override {
    return std::optional(given);
  }

  Status CheckParts(const std::vector<TensorSpec>& tensors) override {
    peer::TensorParts mine;
    for (const TensorSpec& tensor : tensors) {
      const Share part = tensor.part.value_or(Share());
      mine.add_offsets(part.offset);
      mine.add_counts(part.count);
    }
    ASSIGN_OR_RETURN(const auto all, exchange_.Gather(context_.data(), mine));
    for (int t = 0; t < std::ssize(tensors); ++t) {
      std::vector<Share> shares;
      for (const peer::TensorParts& theirs : all) {
        if (t >= std::min(theirs.offsets_size(), theirs.counts_size())) {
          return UnreadableMessage(shares.size());
        }
        shares.push_back({theirs.offsets(t), theirs.counts(t)});
      }
      if (ElementsCovered(std::move(shares)) != *CheckTensor(tensors[t].description)) {
        return Invalid("the ranks' parts do not make up tensor ", Quoted(tensors[t].name()));
      }
    }
    return {};
  }

  Status CheckGradientOnSomeRanks() const override {
    return Invalid("a sharded tensor has a gradient on only some ranks");
  }

 private:
  JobContext& context_;
  RankExchange& exchange_;
  const std::unique_ptr<Collective> this_rank_ = NewOneRank();
};

}  // namespace

std::unique_ptr<Distribution> NewReplicated(JobContext& context) {
  return std::make_unique<Replicated>(context);
}

std::unique_ptr<Distribution> NewPresharded(JobContext& context, RankExchange& exchange) {
  return std::make_unique<Presharded>(context, exchange);
}

}  // namespace offloadd
