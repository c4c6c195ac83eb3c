// SGD with momentum, as torch.optim computes it.
// kernels/update.cc includes this once for each SIMD target, so it has no guard.
#include "kernels/update_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

struct SgdRule : RuleBase {
  static constexpr StateSchema kSchema = RuleOf(Algorithm::kSgd).schema;

  explicit SgdRule(const UpdateSettings& s)
      : RuleBase(s),
        first(s.step == 1),
        nesterov(s.nesterov),
        momentum(static_cast<float>(s.beta1)),
        rate(static_cast<float>(1 - s.dampening)),
        step_size(static_cast<float>(s.lr)) {}

  HWY_INLINE Vector Advance(Vector g, Vector* state) const {
    if (momentum == 0) return g;
    Vector& buffer = state[0];
    buffer = first ? g : hn::MulAdd(g, All(rate), hn::Mul(buffer, All(momentum)));
    return nesterov ? hn::MulAdd(buffer, All(momentum), g) : buffer;
  }

  bool first, nesterov;
  float momentum, rate, step_size;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

OFFLOADD_DEFINE_UPDATE_KERNEL(UpdateBySgd, SgdRule)  // NOLINT(misc-definitions-in-headers)
