#include "client/consensus/vote.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace offloadd {
namespace {

// Replicas' gradients may differ by rounding in kernels that are not deterministic.
constexpr double kReplicaTolerance = 0.01;

peer::GradientVote VoteOf(const GradientSummary& summary) {
  peer::GradientVote vote;
  vote.set_failed(!summary.status.ok());
  vote.set_settings(summary.settings);
  vote.mutable_sum_squares()->Add(summary.sum_squares.begin(), summary.sum_squares.end());
  vote.set_sent(summary.sent);
  vote.set_edited(summary.edited);
  vote.set_late(summary.late);
  return vote;
}

bool HaveEqualLengths(const peer::GradientVote& a, const peer::GradientVote& b) {
  return a.sum_squares_size() == b.sum_squares_size() && a.sent().size() == b.sent().size() &&
         a.edited().size() == b.edited().size() && a.late().size() == b.late().size();
}

uint64_t IdentityOf(const TensorSpec& tensor) {
  return std::hash<std::string>()(
      absl::StrCat(absl::StrJoin(tensor.description.shape(), ","), ":", tensor.name()));
}

StatusOr<uint64_t> SampleWeights(JobContext& context, const Plan& plan, int64_t tensor) {
  if (plan.PiecesOf(tensor).empty()) return 0;
  const Piece& last = plan.PiecesOf(tensor).back();
  const TensorSpec& spec = plan.tensor(tensor);
  std::string bytes(
      std::min<int64_t>(last.tensor_offset + last.count, 1 << 16) * SizeOf(spec.dtype()), 0);
  RETURN_IF_ERROR(Fatal(
      context.CopyAndAwait(bytes.data(), spec.weights, std::ssize(bytes), context.work_stream())));
  return std::hash<std::string>()(bytes);
}

Status NotReplicas(const Plan& plan, uint64_t identity, size_t first_rank, size_t rank) {
  std::string name = "of another stage";
  for (int64_t t = 0; t < plan.tensor_count(); ++t) {
    if (IdentityOf(plan.tensor(t)) == identity) name = Quoted(plan.tensor(t).name());
  }
  return Invalid("tensor ", name, " has the same name and shape on model-parallel ranks ",
                 first_rank, " and ", rank,
                 ", so it counts as a replica, but its weights or gradients differ. If each rank "
                 "holds its own values, set tensor_model_parallel = True on the parameter "
                 "(OFFLOAD_SHARDED in C)");
}

StatusOr<peer::NormVote> NormVoteOf(JobContext& context, const Plan& plan,
                                    const GradientSummary& summary, double scale, bool first_step) {
  peer::NormVote vote;
  double own = 0;
  for (int64_t t = 0; t < plan.tensor_count(); ++t) {
    const double sum = summary.sum_squares[t] * scale * scale;
    if (plan.tensor(t).duplicate) {
      own += 0 * sum;  // Counts only if it is not finite.
    } else if (plan.tensor(t).sharded) {
      own += sum;
    } else {
      ASSIGN_OR_RETURN(const uint64_t weights, first_step ? SampleWeights(context, plan, t) : 0);
      vote.add_replica_ids(IdentityOf(plan.tensor(t)));
      vote.add_replica_weights(weights);
      vote.add_replica_sum_squares(sum);
    }
  }
  vote.set_failed(!summary.status.ok());
  vote.set_sum_squares(own);
  return vote;
}

// Adds up the stages' votes in rank order. Of a replica only the first copy counts.
StatusOr<double> NormOf(const Plan& plan, const std::vector<peer::NormVote>& votes) {
  struct Replica {
    size_t rank;
    uint64_t weights;
    double sum_squares;
  };
  double total = 0;
  Status mismatch;
  std::unordered_map<uint64_t, Replica> counted;
  for (size_t rank = 0; rank < votes.size(); ++rank) {
    const peer::NormVote& vote = votes[rank];
    const int replicas = vote.replica_ids_size();
    if (vote.replica_weights_size() != replicas || vote.replica_sum_squares_size() != replicas) {
      return UnreadableMessage(rank);
    }
    total += vote.sum_squares();
    for (int i = 0; i < replicas; ++i) {
      const Replica replica = {rank, vote.replica_weights(i), vote.replica_sum_squares(i)};
      const auto [entry, is_first] = counted.try_emplace(vote.replica_ids(i), replica);
      total += is_first ? replica.sum_squares : 0 * replica.sum_squares;
      const Replica& first = entry->second;
      const double difference = std::abs(replica.sum_squares - first.sum_squares);
      if (mismatch.ok() && (replica.weights != first.weights ||
                            difference > 2 * kReplicaTolerance * first.sum_squares)) {
        mismatch = NotReplicas(plan, vote.replica_ids(i), first.rank, rank);
      }
    }
  }
  if (std::isfinite(total)) RETURN_IF_ERROR(mismatch);
  return std::sqrt(total);
}

}  // namespace

StatusOr<GradientSummary> VoteOnGradients(JobContext& context, RankExchange& exchange,
                                          const Distribution& distribution, GradientSummary mine) {
  if (context.data().size() == 1) return mine;
  if (absl::IsAborted(mine.status)) return mine.status;
  const peer::GradientVote own = VoteOf(mine);
  ASSIGN_OR_RETURN(const auto votes, exchange.Gather(context.data(), own));

  GradientSummary joint = std::move(mine);
  std::ranges::fill(joint.sum_squares, 0);
  bool failed = false;
  bool settings_differ = false;
  bool sent_differs = false;
  for (size_t rank = 0; rank < votes.size(); ++rank) {
    const peer::GradientVote& vote = votes[rank];
    if (!HaveEqualLengths(vote, own)) return UnreadableMessage(rank);
    failed |= vote.failed();
    settings_differ |= vote.settings() != own.settings();
    sent_differs |= vote.sent() != own.sent();
    for (int t = 0; t < vote.sum_squares_size(); ++t) joint.sum_squares[t] += vote.sum_squares(t);
    JoinFlags(joint.sent, vote.sent());
    JoinFlags(joint.edited, vote.edited());
    JoinFlags(joint.late, vote.late());
  }
  if (failed) joint.status = exchange.Agree(context.data(), joint.status);
  if (sent_differs) joint.status.Update(distribution.CheckGradientOnSomeRanks());
  if (settings_differ) {
    joint.status.Update(Invalid(
        "the ranks differ in this step's settings (lr, betas, eps, weight_decay, max_grad_norm or "
        "loss scale) or in which gradients they discarded. A GradScaler goes its own way on each "
        "rank: use loss_scale= instead"));
  }
  return joint;
}

StatusOr<double> VoteOnNorm(JobContext& context, RankExchange& exchange, const Plan& plan,
                            const GradientSummary& summary, double scale, bool first_step) {
  if (context.model().size() == 1 || absl::IsAborted(summary.status)) {
    RETURN_IF_ERROR(summary.status);
    const std::vector<double>& sums = summary.sum_squares;
    return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)) * scale;
  }
  RETURN_IF_ERROR(exchange.AnnounceToStages(RankExchange::Intent::kStep, summary.status));
  ASSIGN_OR_RETURN(const auto own, NormVoteOf(context, plan, summary, scale, first_step));
  ASSIGN_OR_RETURN(const auto votes, exchange.GatherUneven(context.model(), own));
  if (std::ranges::any_of(votes, &peer::NormVote::failed)) {
    return exchange.Agree(context.model(), summary.status);
  }
  return NormOf(plan, votes);
}

}  // namespace offloadd
