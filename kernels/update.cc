#include "kernels/update.h"

#include <strings.h>

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cc"
#include "hwy/foreach_target.h"
// Highway's own header must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {
namespace {

using Vector = hn::Vec<Floats>;

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }

// A rule's constants are formed in double and rounded once, as PyTorch forms them.
struct Decay {
  explicit Decay(const UpdateSettings& s)
      : scale(static_cast<float>(s.gradient_scale)),
        l2(static_cast<float>(s.decoupled ? 0 : s.weight_decay)),
        shrink(static_cast<float>(s.decoupled ? 1 - s.lr * s.weight_decay : 1)) {}
  float scale, l2, shrink;
};

// A rule advances its state, and returns what `step_size` multiplies.
struct AdamRule : Decay {
  static constexpr bool kSecondState = true;

  explicit AdamRule(const UpdateSettings& s)
      : Decay(s),
        rate1(static_cast<float>(1 - s.beta1)),
        beta2(static_cast<float>(s.beta2)),
        rate2(static_cast<float>(1 - s.beta2)),
        eps(static_cast<float>(s.eps)),
        step_size(static_cast<float>(s.lr / Bias(s, s.beta1))),
        unbias2(static_cast<float>(1 / std::sqrt(Bias(s, s.beta2)))) {}

  static double Bias(const UpdateSettings& s, double beta) {
    return s.bias_correction ? 1 - std::pow(beta, s.step) : 1;
  }

  HWY_INLINE Vector Advance(Vector g, Vector& m, Vector& v) const {
    m = hn::MulAdd(hn::Sub(g, m), All(rate1), m);
    v = hn::MulAdd(hn::Mul(g, All(rate2)), g, hn::Mul(v, All(beta2)));
    return hn::Div(m, hn::MulAdd(hn::Sqrt(v), All(unbias2), All(eps)));
  }

  float rate1, beta2, rate2, eps, step_size, unbias2;
};

// SGD, Adagrad and Lion. They wait for memory, so a branch costs less than three more kernels.
struct OneStateRule : Decay {
  static constexpr bool kSecondState = false;

  explicit OneStateRule(const UpdateSettings& s)
      : Decay(s),
        algorithm(s.algorithm),
        first(s.step == 1),
        nesterov(s.nesterov),
        beta1(static_cast<float>(s.beta1)),
        rate1(static_cast<float>(1 - (algorithm == Algorithm::kSgd ? s.dampening : s.beta1))),
        beta2(static_cast<float>(s.beta2)),
        rate2(static_cast<float>(1 - s.beta2)),
        eps(static_cast<float>(s.eps)),
        initial_sum(static_cast<float>(s.initial_sum)),
        step_size(static_cast<float>(
            s.lr / (algorithm == Algorithm::kAdagrad ? 1 + (s.step - 1) * s.lr_decay : 1))) {}

  HWY_INLINE Vector Advance(Vector g, Vector& m, Vector& /*v*/) const {
    if (algorithm == Algorithm::kAdagrad) {
      m = hn::MulAdd(g, g, first ? All(initial_sum) : m);
      return hn::Div(g, hn::Add(hn::Sqrt(m), All(eps)));
    }
    const Vector blend = hn::MulAdd(g, All(rate1), hn::Mul(m, All(beta1)));
    if (algorithm == Algorithm::kLion) {
      m = hn::MulAdd(g, All(rate2), hn::Mul(m, All(beta2)));
      return hn::IfThenZeroElse(hn::Eq(blend, All(0)), hn::CopySignToAbs(All(1), blend));
    }
    if (beta1 == 0) return g;
    m = first ? g : blend;
    return nesterov ? hn::MulAdd(m, All(beta1), g) : m;
  }

  Algorithm algorithm;
  bool first, nesterov;
  float beta1, rate1, beta2, rate2, eps, initial_sum, step_size;
};

template <typename Rule, typename Gradient, typename Slot>
HWY_INLINE void UpdateTile(const Rule& c, float* master, float* exp_avg, float* exp_avg_sq,
                           const Gradient* gradient, Slot* slot, Vector& moved) {
  const Floats d;
#pragma GCC unroll 4
  for (size_t i = 0; i < kTileElements; i += hn::Lanes(d)) {
    const auto before = hn::LoadU(d, master + i);
    auto p = before;
    auto m = hn::LoadU(d, exp_avg + i);
    auto v = Rule::kSecondState ? hn::LoadU(d, exp_avg_sq + i) : m;
    auto g = hn::Mul(LoadFloats(d, gradient + i), All(c.scale));
    if (c.l2 != 0) g = hn::MulAdd(p, All(c.l2), g);
    p = hn::NegMulAdd(c.Advance(g, m, v), All(c.step_size), hn::Mul(p, All(c.shrink)));
    moved = hn::MulAdd(hn::Sub(p, before), hn::Sub(p, before), moved);
    hn::StoreU(p, d, master + i);
    hn::StoreU(m, d, exp_avg + i);
    if (Rule::kSecondState) hn::StoreU(v, d, exp_avg_sq + i);
    StoreFloats(p, d, slot + i);
  }
}

// Restores the tile that an interrupted call was working on, and returns its first element.
int64_t RollBack(const UpdateArrays& a, bool second_state, const UndoRecord& undo) {
  if (undo.tiles_begun == 0) return 0;
  const int64_t tile = undo.tiles_begun - 1;
  const int64_t at = tile * kTileElements;
  const int64_t count = std::min(kTileElements, a.count - at);
  const UndoRecord::Tile& saved = undo.saved[tile % 2];
  std::copy_n(saved.master, count, a.master + at);
  std::copy_n(saved.exp_avg, count, a.exp_avg + at);
  if (second_state) std::copy_n(saved.exp_avg_sq, count, a.exp_avg_sq + at);
  const int64_t size = SizeOf(a.slot_dtype);
  memcpy(static_cast<char*>(a.slot) + at * size, saved.gradient, count * size);
  return at;
}

template <typename Rule, typename Gradient, typename Slot>
HWY_NOINLINE double UpdateAll(const Rule c, UpdateArrays a, const Gradient* gradient,
                              UndoRecord& undo) {
  if (!Rule::kSecondState) a.exp_avg_sq = a.exp_avg;  // Only so that its offsets are valid.
  Slot* slot = static_cast<Slot*>(a.slot);
  const auto save = [&undo](int64_t at, const float* p, const float* m, const float* v,
                            const Slot* s) HWY_ATTR {
    const uint64_t tile = static_cast<uint64_t>(at) / kTileElements;
    UndoRecord::Tile& saved = undo.saved[tile % 2];
    SaveTile(p, saved.master);
    SaveTile(m, saved.exp_avg);
    if (Rule::kSecondState) SaveTile(v, saved.exp_avg_sq);
    SaveTile(s, saved.gradient);
    MarkBegun(undo, static_cast<int64_t>(tile));
  };
  Vector moved = All(0);
  int64_t at = RollBack(a, Rule::kSecondState, undo);
  for (; at + kTileElements <= a.count; at += kTileElements) {
    PrefetchTile(a.master + at);
    PrefetchTile(a.exp_avg + at);
    if (Rule::kSecondState) PrefetchTile(a.exp_avg_sq + at);
    PrefetchTile(slot + at);
    if (a.accumulator != nullptr) PrefetchTile(gradient + at);
    save(at, a.master + at, a.exp_avg + at, a.exp_avg_sq + at, slot + at);
    UpdateTile(c, a.master + at, a.exp_avg + at, a.exp_avg_sq + at, gradient + at, slot + at,
               moved);
  }
  const int64_t rest = a.count - at;
  if (rest == 0) return hn::GetLane(hn::SumOfLanes(Floats(), moved));
  PaddedTile p(a.master + at, rest);
  PaddedTile m(a.exp_avg + at, rest);
  PaddedTile v(a.exp_avg_sq + at, rest);
  PaddedTile s(slot + at, rest);
  const PaddedTile g(gradient + at, rest);
  save(at, p.values, m.values, v.values, s.values);
  UpdateTile(c, p.values, m.values, v.values, g.values, s.values, moved);
  p.CopyTo(a.master + at, rest);
  m.CopyTo(a.exp_avg + at, rest);
  if (Rule::kSecondState) v.CopyTo(a.exp_avg_sq + at, rest);
  s.CopyTo(slot + at, rest);
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

template <typename Rule>
double UpdateBy(const Rule& rule, const UpdateArrays& a, UndoRecord& undo) {
  const FlushSubnormals flush;
  return WithType(a.slot_dtype, [&]<typename Slot>(Slot) {
    if (a.accumulator != nullptr) return UpdateAll<Rule, float, Slot>(rule, a, a.accumulator, undo);
    return UpdateAll<Rule, Slot, Slot>(rule, a, static_cast<const Slot*>(a.slot), undo);
  });
}

}  // namespace

double ApplyUpdateImpl(const UpdateSettings& settings, const UpdateArrays& a, UndoRecord& undo) {
  if (settings.algorithm == Algorithm::kAdam) return UpdateBy(AdamRule(settings), a, undo);
  return UpdateBy(OneStateRule(settings), a, undo);
}

const char* TargetNameImpl() { return hwy::TargetName(HWY_TARGET); }

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {

HWY_EXPORT(ApplyUpdateImpl);
HWY_EXPORT(TargetNameImpl);

double ApplyUpdate(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo) {
  return HWY_DYNAMIC_DISPATCH(ApplyUpdateImpl)(settings, arrays, undo);
}

const char* SimdTargetName() { return HWY_DYNAMIC_DISPATCH(TargetNameImpl)(); }

std::vector<std::string> SimdTargetNames() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

bool ChooseSimdTarget(const std::string& name) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (strcasecmp(name.c_str(), hwy::TargetName(target)) != 0) continue;
    hwy::DisableTargets(target - 1);  // Better targets have lower bits.
    return true;
  }
  return false;
}

}  // namespace offloadd
#endif
