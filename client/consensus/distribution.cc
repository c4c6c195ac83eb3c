#include "client/consensus/distribution.h"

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
      ASSIGN_OR_RETURN(const Selection selection, tensor.selection());
      mine.add_marks(selection.Mark(part.offset, part.count));
    }
    ASSIGN_OR_RETURN(const auto all, exchange_.Gather(context_.data(), mine));
    for (int t = 0; t < std::ssize(tensors); ++t) {
      uint64_t mark = 0;
      for (size_t rank = 0; rank < all.size(); ++rank) {
        if (t >= all[rank].marks_size()) return UnreadableMessage(rank);
        mark += all[rank].marks(t);
      }
      if (mark != Selection::WholeMark(*CheckTensor(tensors[t].description))) {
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
