#include "kernels/adam.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/adam.cc"
#include "hwy/foreach_target.h"
// Highway's own header must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {
namespace {

// Formed in double and rounded once, as PyTorch forms them.
struct Constants {
  explicit Constants(const AdamSettings& s)
      : scale(static_cast<float>(s.gradient_scale)),
        l2(static_cast<float>(s.decoupled ? 0 : s.weight_decay)),
        shrink(static_cast<float>(s.decoupled ? 1 - s.lr * s.weight_decay : 1)),
        rate1(static_cast<float>(1 - s.beta1)),
        beta2(static_cast<float>(s.beta2)),
        rate2(static_cast<float>(1 - s.beta2)),
        eps(static_cast<float>(s.eps)),
        step_size(static_cast<float>(s.lr / (1 - std::pow(s.beta1, s.step)))),
        unbias2(static_cast<float>(1 / std::sqrt(1 - std::pow(s.beta2, s.step)))) {}
  float scale, l2, shrink, rate1, beta2, rate2, eps, step_size, unbias2;
};

template <typename Gradient, typename Slot>
HWY_INLINE void UpdateTile(const Constants& c, float* master, float* exp_avg, float* exp_avg_sq,
                           const Gradient* gradient, Slot* slot) {
  const Floats d;
#pragma GCC unroll 4
  for (size_t i = 0; i < kTileElements; i += hn::Lanes(d)) {
    auto p = hn::LoadU(d, master + i);
    auto m = hn::LoadU(d, exp_avg + i);
    auto v = hn::LoadU(d, exp_avg_sq + i);
    auto g = hn::Mul(LoadFloats(d, gradient + i), hn::Set(d, c.scale));
    if (c.l2 != 0) g = hn::MulAdd(p, hn::Set(d, c.l2), g);
    m = hn::MulAdd(hn::Sub(g, m), hn::Set(d, c.rate1), m);
    v = hn::MulAdd(hn::Mul(g, hn::Set(d, c.rate2)), g, hn::Mul(v, hn::Set(d, c.beta2)));
    const auto denominator = hn::MulAdd(hn::Sqrt(v), hn::Set(d, c.unbias2), hn::Set(d, c.eps));
    p = hn::NegMulAdd(hn::Div(m, denominator), hn::Set(d, c.step_size),
                      hn::Mul(p, hn::Set(d, c.shrink)));
    hn::StoreU(p, d, master + i);
    hn::StoreU(m, d, exp_avg + i);
    hn::StoreU(v, d, exp_avg_sq + i);
    StoreFloats(p, d, slot + i);
  }
}

// Restores the tile that an interrupted call was working on, and returns its first element.
int64_t RollBack(const AdamArrays& a, const UndoRecord& undo) {
  if (undo.tiles_begun == 0) return 0;
  const int64_t tile = undo.tiles_begun - 1;
  const int64_t at = tile * kTileElements;
  const int64_t count = std::min(kTileElements, a.count - at);
  const UndoRecord::Tile& saved = undo.saved[tile % 2];
  std::copy_n(saved.master, count, a.master + at);
  std::copy_n(saved.exp_avg, count, a.exp_avg + at);
  std::copy_n(saved.exp_avg_sq, count, a.exp_avg_sq + at);
  const int64_t size = SizeOf(a.slot_dtype);
  memcpy(static_cast<char*>(a.slot) + at * size, saved.gradient, count * size);
  return at;
}

template <typename Gradient, typename Slot>
HWY_NOINLINE void UpdateAll(const Constants c, const AdamArrays a, const Gradient* gradient,
                            UndoRecord& undo) {
  Slot* slot = static_cast<Slot*>(a.slot);
  const auto save = [&undo](int64_t at, const float* p, const float* m, const float* v,
                            const Slot* s) HWY_ATTR {
    const uint64_t tile = static_cast<uint64_t>(at) / kTileElements;
    UndoRecord::Tile& saved = undo.saved[tile % 2];
    SaveTile(p, saved.master);
    SaveTile(m, saved.exp_avg);
    SaveTile(v, saved.exp_avg_sq);
    SaveTile(s, saved.gradient);
    MarkBegun(undo, static_cast<int64_t>(tile));
  };
  int64_t at = RollBack(a, undo);
  for (; at + kTileElements <= a.count; at += kTileElements) {
    PrefetchTile(a.master + at);
    PrefetchTile(a.exp_avg + at);
    PrefetchTile(a.exp_avg_sq + at);
    PrefetchTile(slot + at);
    if (a.accumulator != nullptr) PrefetchTile(gradient + at);
    save(at, a.master + at, a.exp_avg + at, a.exp_avg_sq + at, slot + at);
    UpdateTile(c, a.master + at, a.exp_avg + at, a.exp_avg_sq + at, gradient + at, slot + at);
  }
  const int64_t rest = a.count - at;
  if (rest == 0) return;
  PaddedTile p(a.master + at, rest);
  PaddedTile m(a.exp_avg + at, rest);
  PaddedTile v(a.exp_avg_sq + at, rest);
  PaddedTile s(slot + at, rest);
  const PaddedTile g(gradient + at, rest);
  save(at, p.values, m.values, v.values, s.values);
  UpdateTile(c, p.values, m.values, v.values, g.values, s.values);
  p.CopyTo(a.master + at, rest);
  m.CopyTo(a.exp_avg + at, rest);
  v.CopyTo(a.exp_avg_sq + at, rest);
  s.CopyTo(slot + at, rest);
}

}  // namespace

void AdamUpdateImpl(const AdamSettings& settings, const AdamArrays& a, UndoRecord& undo) {
  const Constants constants(settings);
  const FlushSubnormals flush;
  WithType(a.slot_dtype, [&]<typename Slot>(Slot) {
    if (a.accumulator != nullptr) {
      UpdateAll<float, Slot>(constants, a, a.accumulator, undo);
    } else {
      UpdateAll<Slot, Slot>(constants, a, static_cast<const Slot*>(a.slot), undo);
    }
  });
}

const char* TargetNameImpl() { return hwy::TargetName(HWY_TARGET); }

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {

HWY_EXPORT(AdamUpdateImpl);
HWY_EXPORT(TargetNameImpl);

void AdamUpdate(const AdamSettings& settings, const AdamArrays& arrays, UndoRecord& undo) {
  HWY_DYNAMIC_DISPATCH(AdamUpdateImpl)(settings, arrays, undo);
}

const char* SimdTargetName() { return HWY_DYNAMIC_DISPATCH(TargetNameImpl)(); }

}  // namespace offloadd
#endif
