#include "client/ctl/busy_estimate.h"

#include <algorithm>

namespace offloadd {
namespace {

// Arithmetic limits a forecast, so its time hardly depends on the state's format. It takes as long
// as sweeping the 16-bit slots this many times, where an fp32 update takes seven.
constexpr double kForecastSweeps = 10;
constexpr double kCompletionBytes = 5;

// The embedding's gradient comes last and its weights are needed first, so nothing hides its
// update.
constexpr double kFirstLayerShare = 0.05;

}  // namespace

// Each array counts twice, since a cache line that is only read or only written takes about as
// long.
double EstimateBusy(const StepCosts& c) {
  const double f = c.forward_seconds, line = 2 * c.seconds_per_byte;
  const double slot = line * static_cast<double>(c.slot_bytes), sums = c.passes > 1 ? 4 * line : 0;
  const double update = line * static_cast<double>(c.state_bytes) + slot + sums / 2;
  const double intake = c.early ? slot + sums / 2 : slot + sums;  // Of one pass.
  const double last_backward = std::max(2 * f, intake + sums / 4);
  const double idle = last_backward - intake - sums / 4;
  const double early =
      c.early ? std::min(idle / (kForecastSweeps * slot), 1 - kFirstLayerShare) : 0;
  const double completion = kCompletionBytes * c.seconds_per_byte;
  const double first_forward =
      std::max(kFirstLayerShare * update + f, (1 - early) * update + early * completion);
  const double between = (c.passes - 1) * std::max(3 * f, intake);
  return 3 * f * c.passes / (first_forward + between + last_backward);
}

}  // namespace offloadd
