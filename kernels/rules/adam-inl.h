// Adam and AdamW, as torch.optim computes them.
// kernels/update.cc includes this once for each SIMD target, so it has no guard.
#include <cmath>

#include "kernels/update_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

struct AdamRule : RuleBase {
  static constexpr StateSchema kSchema = RuleOf(Algorithm::kAdam).schema;

  explicit AdamRule(const UpdateSettings& s)
      : RuleBase(s),
        rate1(static_cast<float>(1 - s.beta1)),
        beta2(static_cast<float>(s.beta2)),
        rate2(static_cast<float>(1 - s.beta2)),
        eps(static_cast<float>(s.eps)),
        step_size(static_cast<float>(s.lr / Bias(s, s.beta1))),
        unbias2(static_cast<float>(1 / std::sqrt(Bias(s, s.beta2)))) {}

  static double Bias(const UpdateSettings& s, double beta) {
    return s.bias_correction ? 1 - std::pow(beta, s.step) : 1;
  }

  HWY_INLINE Quotient Advance(Vector g, Vector* state) const {
    Vector& m = state[0];
    Vector& v = state[1];
    m = hn::MulAdd(hn::Sub(g, m), All(rate1), m);
    v = hn::MulAdd(hn::Mul(g, All(rate2)), g, hn::Mul(v, All(beta2)));
    return {m, v, unbias2, eps};
  }

  float rate1, beta2, rate2, eps, step_size, unbias2;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

OFFLOADD_DEFINE_UPDATE_KERNEL(UpdateByAdam, AdamRule)  // NOLINT(misc-definitions-in-headers)
