#include "client/consensus/vote.h"

#include <cmath>
#include <numeric>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace offloadd {
namespace {

// Replicas' gradients may differ by rounding in kernels that are not deterministic.
constexpr double kReplicaTolerance = 0.01;

void Join(Flags& flags, std::string_view& theirs) {
  for (size_t i = 0; i < flags.size(); ++i) flags[i] = static_cast<char>(flags[i] | theirs[i]);
  theirs.remove_prefix(flags.size());
}

uint64_t IdentityOf(const TensorSpec& tensor) {
  return std::hash<std::string>()(
      absl::StrCat(absl::StrJoin(tensor.description.shape(), ","), ":", tensor.name()));
}

struct Replica {
  uint64_t identity;
  uint64_t weights;  // A hash of the first ones, or zero.
  double sum_squares;
};

StatusOr<uint64_t> SampleWeights(Rig& rig, const Plan& plan, int64_t tensor) {
  if (plan.PiecesOf(tensor).empty()) return 0;
  const Piece& last = plan.PiecesOf(tensor).back();
  const TensorSpec& spec = plan.tensor(tensor);
  std::string bytes(
      std::min<int64_t>(last.tensor_offset + last.count, 1 << 16) * SizeOf(spec.dtype()), 0);
  RETURN_IF_ERROR(
      Fatal(rig.CopyAndAwait(bytes.data(), spec.weights, std::ssize(bytes), rig.work_stream())));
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

}  // namespace

StatusOr<Ballot> VoteOnGradients(Rig& rig, Council& council, Ballot mine) {
  if (rig.data().size() == 1) return mine;
  if (absl::IsAborted(mine.status)) return mine.status;
  std::string bytes(1, mine.status.ok() ? 0 : 1);
  AppendBytes(bytes, mine.settings);
  for (const double sum : mine.sum_squares) AppendBytes(bytes, sum);
  bytes += mine.sent + mine.edited + mine.late;
  ASSIGN_OR_RETURN(const auto all, council.Gather(rig.data(), bytes));

  Ballot joint = mine;
  std::ranges::fill(joint.sum_squares, 0);
  bool failed = false;
  bool differ = false;
  bool uneven = false;
  for (std::string_view theirs : all) {
    failed |= TakeBytes<char>(theirs) != 0;
    differ |= TakeBytes<uint64_t>(theirs) != mine.settings;
    for (double& sum : joint.sum_squares) sum += TakeBytes<double>(theirs);
    uneven |= rig.presharded() && !theirs.starts_with(mine.sent);
    for (Flags* flags : {&joint.sent, &joint.edited, &joint.late}) Join(*flags, theirs);
  }
  if (failed) {
    joint.status = council.Agree(rig.data(), mine.status);
  } else if (uneven) {
    joint.status = Invalid("a sharded tensor has a gradient on only some ranks");
  } else if (differ) {
    joint.status = Invalid(
        "the ranks differ in this step's settings (lr, betas, eps, weight_decay, max_grad_norm or "
        "loss scale) or in which gradients they discarded. A GradScaler goes its own way on each "
        "rank: use loss_scale= instead");
  }
  return joint;
}

StatusOr<double> VoteOnNorm(Rig& rig, Council& council, const Plan& plan, const Ballot& ballot,
                            double scale, bool first_step) {
  if (rig.model().size() == 1 || absl::IsAborted(ballot.status)) {
    RETURN_IF_ERROR(ballot.status);
    return std::sqrt(std::accumulate(ballot.sum_squares.begin(), ballot.sum_squares.end(), 0.0)) *
           scale;
  }
  RETURN_IF_ERROR(council.AnnounceToStages(Council::Intent::kStep, ballot.status));
  double own = 0;
  std::string replicas;
  for (int64_t t = 0; t < plan.tensor_count(); ++t) {
    const double sum = ballot.sum_squares[t] * scale * scale;
    if (plan.tensor(t).duplicate) {
      own += 0 * sum;  // Counts only if it is not finite.
    } else if (plan.tensor(t).sharded) {
      own += sum;
    } else {
      ASSIGN_OR_RETURN(const uint64_t weights, first_step ? SampleWeights(rig, plan, t) : 0);
      AppendBytes(replicas, Replica{IdentityOf(plan.tensor(t)), weights, sum});
    }
  }
  std::string bytes(1, ballot.status.ok() ? 0 : 1);
  AppendBytes(bytes, own);
  ASSIGN_OR_RETURN(const auto all, council.GatherUneven(rig.model(), bytes + replicas));

  double total = 0;
  Status mismatch;
  std::unordered_map<uint64_t, std::pair<size_t, Replica>> counted;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    std::string_view theirs = all[rank];
    if (TakeBytes<char>(theirs) != 0) return council.Agree(rig.model(), ballot.status);
    total += TakeBytes<double>(theirs);
    while (!theirs.empty()) {
      const auto replica = TakeBytes<Replica>(theirs);
      const auto [entry, is_first] = counted.try_emplace(replica.identity, rank, replica);
      total += is_first ? replica.sum_squares : 0 * replica.sum_squares;
      const auto& [first_rank, first] = entry->second;
      if (mismatch.ok() &&
          (replica.weights != first.weights || std::abs(replica.sum_squares - first.sum_squares) >
                                                   2 * kReplicaTolerance * first.sum_squares)) {
        mismatch = NotReplicas(plan, replica.identity, first_rank, rank);
      }
    }
  }
  if (std::isfinite(total)) RETURN_IF_ERROR(mismatch);
  return std::sqrt(total);
}

}  // namespace offloadd
