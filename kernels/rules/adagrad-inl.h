// Adagrad, as torch.optim computes it.
// kernels/update.cc includes this once for each SIMD target, so it has no guard.
#include "kernels/update_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

struct AdagradRule : RuleBase {
  static constexpr StateSchema kSchema = RuleOf(Algorithm::kAdagrad).schema;

  explicit AdagradRule(const UpdateSettings& s)
      : RuleBase(s),
        first(s.step == 1),
        eps(static_cast<float>(s.eps)),
        initial_sum(static_cast<float>(s.initial_sum)),
        step_size(static_cast<float>(s.lr / (1 + (s.step - 1) * s.lr_decay))) {}

  HWY_INLINE Quotient Advance(Vector g, Vector* state) const {
    Vector& sum = state[0];
    sum = hn::MulAdd(g, g, first ? All(initial_sum) : sum);
    return {g, sum, 1, eps};
  }

  bool first;
  float eps, initial_sum, step_size;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

OFFLOADD_DEFINE_UPDATE_KERNEL(UpdateByAdagrad, AdagradRule)  // NOLINT(misc-definitions-in-headers)
