#include "client/job/step_guess.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "base/log.h"

namespace offloadd {
namespace {

// The median of so many is not misled by one spike.
constexpr size_t kNormsKept = 3;

// The update of a smaller job takes less time than the talk about it.
constexpr int64_t kLeastBytesForAuto = 1 << 20;

}  // namespace

double UnscaleOf(const wire::Prepare& settings, const Plan& plan) {
  return 1 / (settings.loss_scale() * plan.slices());
}

double ScaleOf(const wire::Prepare& settings, const Plan& plan, double norm) {
  const double most = settings.max_grad_norm();
  return UnscaleOf(settings, plan) * (most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1);
}

// A model on the host would lose to the forecasts the very cores that it computes on.
bool StepGuess::IsWanted() const {
  using enum JobOptions::EarlyUpdate;
  if (options_.early_update == kOff || !context_.transport().WindowsAreSlots()) return false;
  return options_.early_update == kOn ||
         (!context_.device().IsHost() && plan_.largest_slice_bytes() >= kLeastBytesForAuto);
}

Status StepGuess::RequireMemory() {
  if (options_.early_update != JobOptions::EarlyUpdate::kOn) return {};
  wire::Request request;
  request.mutable_expect()->set_required(true);
  ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
  if (context_.is_first_rank() && plan_.segment_count() > 0 &&
      std::ranges::count(reply.spares(), 0) == reply.spares_size()) {
    Log("the early update is not used, since it needs 16-bit gradients, state in RAM and a daemon "
        "on this machine");
  }
  return {};
}

Status StepGuess::Announce(const wire::Prepare& settings) {
  if (!IsWanted()) return {};
  wire::Request request;
  wire::Expect& expect = *request.mutable_expect();
  *expect.mutable_settings()->mutable_groups() = settings.groups();
  expect.mutable_settings()->set_loss_scale(1);
  expect.mutable_settings()->set_average_decay(options_.average_decay.value_or(0));
  expect.set_required(options_.early_update == JobOptions::EarlyUpdate::kOn);
  expect.set_borrows_spares(passes_ > 1);
  if (!norms_.empty()) {
    std::vector<double> sorted(norms_.begin(), norms_.end());
    std::ranges::sort(sorted);
    const double guess = sorted.size() == kNormsKept ? sorted[kNormsKept / 2] : norms_.back();
    expect.set_least_scale(ScaleOf(settings, plan_, guess * kWindow));
    expect.set_most_scale(ScaleOf(settings, plan_, guess / kWindow));
  }
  std::string text = request.SerializeAsString();
  if (announced_ == text) return {};
  ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
  RETURN_IF_ERROR(Fatal(context_.transport().FollowSpares(reply)));
  sender_.ExpectPasses(passes_, reply.lends_spares());
  announced_ = std::move(text);
  return {};
}

void StepGuess::StepCommitted(double norm) {
  announced_.reset();
  passes_ = sender_.passes();
  if (std::isfinite(norm)) norms_.push_back(norm);
  if (norms_.size() > kNormsKept) norms_.pop_front();
}

}  // namespace offloadd
