// One step of any rule on a vector of elements. Highway includes this once for each target.
#if defined(KERNELS_RULE_STEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_RULE_STEP_INL_H_
#undef KERNELS_RULE_STEP_INL_H_
#else
#define KERNELS_RULE_STEP_INL_H_
#endif

#include <cmath>

#include "hwy/highway.h"
#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

// top / (sqrt(square) * factor + eps), where the factor is positive and eps is not negative.
struct Quotient {
  Vector top, square;
  float factor, eps;
};

// The loop scales the gradient and decays the weight. A rule derives from this, and adds:
//
//   static constexpr StateSchema kSchema
//   a constructor from UpdateSettings
//   Advance(Vector gradient, Vector* state) const
//   float step_size
//
// Advance changes `state`, which has the states after the master, and returns what is multiplied by
// `step_size` and taken from the weight. A rule's constants are formed in double and rounded once,
// as PyTorch forms them.
//
// Forecasts rest on the form of that result. It is either a Vector that is monotone in the
// gradient, or a Quotient whose top never falls as the gradient grows, and whose square never
// falls as the gradient's size grows.
struct RuleBase {
  explicit RuleBase(const UpdateSettings& s)
      : scale(static_cast<float>(s.gradient_scale)),
        l2(static_cast<float>(s.decoupled ? 0 : s.weight_decay)),
        shrink(static_cast<float>(s.decoupled ? 1 - s.lr * s.weight_decay : 1)),
        average_rate(static_cast<float>(1 - s.average_decay)),
        noise(s) {}

  HWY_INLINE Vector WithDecay(Vector scaled, Vector master) const {
    return l2 != 0 ? hn::MulAdd(master, All(l2), scaled) : scaled;
  }

  float scale, l2, shrink, average_rate;
  Noise noise;
};

HWY_INLINE Vector ValueOf(Vector direction) { return direction; }
HWY_INLINE Vector BottomOf(Quotient q) {
  return hn::MulAdd(hn::Sqrt(q.square), All(q.factor), All(q.eps));
}
HWY_INLINE Vector ValueOf(Quotient direction) {
  return hn::Div(direction.top, BottomOf(direction));
}

template <typename Planes, typename Rule>
HWY_INLINE Vector MasterAfter(const Rule& rule, Vector before, Vector direction, Bits noise) {
  const Vector shrunk = hn::Mul(before, All(rule.shrink));
  return Planes::RoundMaster(hn::NegMulAdd(direction, All(rule.step_size), shrunk), noise);
}

// `values` has a vector of each state.
template <typename Planes, typename Rule>
HWY_INLINE void Step(const Rule& rule, Vector gradient, Bits noise, Vector* values) {
  const Vector g = rule.WithDecay(hn::Mul(gradient, All(rule.scale)), values[0]);
  values[0] = MasterAfter<Planes>(rule, values[0], ValueOf(rule.Advance(g, values + 1)), noise);
}

HWY_INLINE void Blend(Vector master, float rate, float* average) {
  const Vector before = hn::LoadU(Floats(), average);
  hn::StoreU(hn::MulAdd(hn::Sub(master, before), All(rate), before), Floats(), average);
}

// By way of integers, since some targets would compare the float, which may be a NaN, with zero.
HWY_INLINE Vector IfSignsDiffer(Vector one, Vector other, Vector yes, Vector no) {
  const hn::RebindToSigned<Floats> d;
  return hn::BitCast(Floats(), hn::IfNegativeThenElse(hn::BitCast(d, hn::Xor(one, other)),
                                                      hn::BitCast(d, yes), hn::BitCast(d, no)));
}

// At least or at most 1 / BottomOf(q), as `margin` is below or above 1, or else not finite. Square
// roots and divisions would take most of a forecast's time. x86 has estimates that are off by less
// than 2^-11, unless the result is too small for a float, which takes an eps beyond
// kLargestForecastEps.
HWY_INLINE Vector BoundInverse(Quotient q, float margin) {
  const Vector factor = All(q.factor * margin), eps = All(q.eps * margin);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const Vector root = hn::IfThenZeroElse(
      hn::Eq(q.square, All(0)), hn::Mul(q.square, hn::ApproximateReciprocalSqrt(q.square)));
  return hn::ApproximateReciprocal(hn::MulAdd(root, factor, eps));
#else
  return hn::Div(All(1), hn::MulAdd(hn::Sqrt(q.square), factor, eps));
#endif
}

// Both make two directions, between which lies the direction for any scale between the near and the
// far one. Rounding keeps every operation monotone, so these bounds always hold. With `shrinks`,
// the gradient may be smaller at the far scale.
HWY_INLINE void Bound(Vector near, Vector far, Vector /*scaled*/, bool /*shrinks*/, Vector& first,
                      Vector& second) {
  first = near;
  second = far;
}

// From the near scale to the far one, the top moves in the direction of the scaled gradient.
HWY_INLINE void Bound(Quotient near, Quotient far, Vector scaled, bool shrinks, Vector& first,
                      Vector& second) {
  constexpr float kMargin = 0x1p-9F;
  if (shrinks) {
    const auto is_smaller = hn::Lt(far.square, near.square);
    const Vector least = hn::IfThenElse(is_smaller, far.square, near.square);
    far.square = hn::IfThenElse(is_smaller, near.square, far.square);
    near.square = least;
  }
  const Vector most = BoundInverse(near, 1 - kMargin), least = BoundInverse(far, 1 + kMargin);
  first = hn::Mul(near.top, IfSignsDiffer(near.top, scaled, most, least));
  second = hn::Mul(far.top, IfSignsDiffer(far.top, scaled, least, most));
}

// Sets two masters, between which lies the new one for any scale from the rule's to `far_scale`. If
// that cannot be said, their difference is not finite.
template <typename Planes, typename Rule>
HWY_INLINE void BoundStep(const Rule& rule, float far_scale, Vector gradient, Bits noise,
                          const Vector* values, Vector& first, Vector& second) {
  constexpr int kStates = Rule::kSchema.size();
  const Vector scaled = hn::Mul(gradient, All(far_scale));
  const Vector near = rule.WithDecay(hn::Mul(gradient, All(rule.scale)), values[0]);
  const Vector far = rule.WithDecay(scaled, values[0]);
  Vector near_values[kStates], far_values[kStates];
#pragma GCC unroll 8
  for (int s = 0; s < kStates; ++s) near_values[s] = far_values[s] = values[s];
  Bound(rule.Advance(near, near_values + 1), rule.Advance(far, far_values + 1), scaled,
        rule.l2 != 0, first, second);
  first = MasterAfter<Planes>(rule, values[0], first, noise);
  second = MasterAfter<Planes>(rule, values[0], second, noise);
  // With the decay added, the gradient may pass through zero, where its size is least.
  if (rule.l2 != 0) first = IfSignsDiffer(near, far, All(INFINITY), first);
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERNELS_RULE_STEP_INL_H_
