// How the data-parallel ranks hold a job's tensors: each of them all, or each a part.
#ifndef CLIENT_CONSENSUS_DISTRIBUTION_H_
#define CLIENT_CONSENSUS_DISTRIBUTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "client/consensus/rank_exchange.h"
#include "client/runtime/plan.h"

namespace offloadd {

// It is chosen when the job is made, and borrows what it is made from. One thread at a time. Its
// refusals change nothing.
class Distribution {
 public:
  virtual ~Distribution() = default;

  // The ranks that a bucket is summed over and gathered from.
  virtual Collective& bucket_group() const = 0;

  // The TensorSpec::part of the caller's tensor `index`, for which the caller has given `given`.
  virtual StatusOr<std::optional<Share>> PartOf(int64_t index, Share given) const = 0;

  // Refuses tensors that the ranks do not hold exactly once between them. The ranks have already
  // compared their names and shapes. Collective.
  virtual Status CheckParts(const std::vector<TensorSpec>& tensors) = 0;

  // What follows from a tensor that has a gradient on only some ranks.
  virtual Status CheckGradientOnSomeRanks() const = 0;
};

// Every rank has the whole weights, and the library sums the ranks' gradients.
std::unique_ptr<Distribution> NewReplicated(JobContext& context);

// As under FSDP, each rank has a part of each tensor, and gradients that are averaged already.
std::unique_ptr<Distribution> NewPresharded(JobContext& context, RankExchange& exchange);

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_DISTRIBUTION_H_
