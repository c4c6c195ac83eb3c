// The ranks' decision on a step.
#ifndef CLIENT_CONSENSUS_VOTE_H_
#define CLIENT_CONSENSUS_VOTE_H_

#include <cstdint>
#include <vector>

#include "client/consensus/distribution.h"
#include "client/consensus/rank_exchange.h"
#include "client/runtime/plan.h"

namespace offloadd {

// What one data-parallel rank knows of a step's gradients or, after the vote, what the group does.
// Each list is equally long on all ranks, even on one that has failed.
struct GradientSummary {
  Status status;
  uint64_t settings = 0;            // A hash of what must be equal on all ranks.
  std::vector<double> sum_squares;  // For each tensor.
  Flags sent, edited;               // For each tensor.
  Flags late;                       // For each bucket that the ranks share.
};

// Adds the sums in rank order, so every rank gets the same bits, and joins the flags. The result's
// status is any rank's failure. Collective over the data-parallel group.
StatusOr<GradientSummary> VoteOnGradients(JobContext& context, RankExchange& exchange,
                                          const Distribution& distribution, GradientSummary mine);

// The norm of the gradient times `scale`, over the model-parallel group, which counts replicas
// once. It is not finite if any gradient is not. Fails on all ranks if one's summary has. Replicas
// are refused if their gradients differ, or at the `first_step` their weights. Collective.
StatusOr<double> VoteOnNorm(JobContext& context, RankExchange& exchange, const Plan& plan,
                            const GradientSummary& summary, double scale, bool first_step);

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_VOTE_H_
