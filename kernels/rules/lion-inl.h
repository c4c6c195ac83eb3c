// Lion, which moves each weight by the sign of a blend of its momentum and its gradient.
// kernels/update.cc includes this once for each SIMD target, so it has no guard.
#include "kernels/update_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

struct LionRule : RuleBase {
  static constexpr StateSchema kSchema = RuleOf(Algorithm::kLion).schema;

  explicit LionRule(const UpdateSettings& s)
      : RuleBase(s),
        beta1(static_cast<float>(s.beta1)),
        rate1(static_cast<float>(1 - s.beta1)),
        beta2(static_cast<float>(s.beta2)),
        rate2(static_cast<float>(1 - s.beta2)),
        step_size(static_cast<float>(s.lr)) {}

  HWY_INLINE Vector Advance(Vector g, Vector* state) const {
    Vector& m = state[0];
    const Vector blend = hn::MulAdd(g, All(rate1), hn::Mul(m, All(beta1)));
    m = hn::MulAdd(g, All(rate2), hn::Mul(m, All(beta2)));
    return hn::IfThenZeroElse(hn::Eq(blend, All(0)), hn::CopySignToAbs(All(1), blend));
  }

  float beta1, rate1, beta2, rate2, step_size;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

OFFLOADD_DEFINE_UPDATE_KERNEL(UpdateByLion, LionRule)  // NOLINT(misc-definitions-in-headers)
