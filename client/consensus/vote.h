// The ranks' decision on a step.
#ifndef CLIENT_CONSENSUS_VOTE_H_
#define CLIENT_CONSENSUS_VOTE_H_

#include "client/consensus/rank_exchange.h"
#include "client/runtime/plan.h"

namespace offloadd {

// One data-parallel rank's view, or after the vote, the group's.
struct Ballot {
  Status status;
  uint64_t settings = 0;            // A hash of what must be equal on all ranks.
  std::vector<double> sum_squares;  // For each tensor.
  Flags sent, edited;               // For each tensor.
  Flags late;                       // For each bucket.
};

// Adds the sums in rank order, so every rank gets the same bits, and joins the flags. The result's
// status is any rank's failure. Collective over the data-parallel group.
StatusOr<Ballot> VoteOnGradients(Rig& rig, Council& council, Ballot mine);

// The norm of the gradient times `scale`, over the model-parallel group, which counts replicas
// once. It is not finite if any gradient is not. Fails on all ranks if one's ballot has.
// Collective.
// Replicas are refused if their gradients differ, or at the `first_step` their weights.
StatusOr<double> VoteOnNorm(Rig& rig, Council& council, const Plan& plan, const Ballot& ballot,
                            double scale, bool first_step);

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_VOTE_H_
