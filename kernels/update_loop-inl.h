// The pass over memory that all update rules share. Highway includes this once for each target.
#if defined(KERNELS_UPDATE_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_UPDATE_LOOP_INL_H_
#undef KERNELS_UPDATE_LOOP_INL_H_
#else
#define KERNELS_UPDATE_LOOP_INL_H_
#endif

#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/simd-inl.h"
#include "kernels/update.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

using Vector = hn::Vec<Floats>;

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }

// The loop scales the gradient and decays the weight. A rule derives from this, and adds:
//
//   static constexpr StateSchema kSchema
//   a constructor from UpdateSettings
//   Vector Advance(Vector gradient, Vector* state) const
//   float step_size
//
// Advance changes `state`, which has the planes after the master, and returns what is multiplied by
// `step_size` and taken from the weight. A rule's constants are formed in double and rounded once,
// as PyTorch forms them.
struct RuleBase {
  explicit RuleBase(const UpdateSettings& s)
      : scale(static_cast<float>(s.gradient_scale)),
        l2(static_cast<float>(s.decoupled ? 0 : s.weight_decay)),
        shrink(static_cast<float>(s.decoupled ? 1 - s.lr * s.weight_decay : 1)) {}
  float scale, l2, shrink;
};

template <typename Rule, size_t kPlanes, typename Gradient, typename Slot>
HWY_INLINE void UpdateVector(const Rule& rule, float* const (&planes)[kPlanes],
                             const Gradient* gradient, Slot* slot, int64_t at, Vector& moved) {
  const Floats d;
  Vector values[kPlanes];
#pragma GCC unroll 8
  for (size_t plane = 0; plane < kPlanes; ++plane) values[plane] = hn::LoadU(d, planes[plane] + at);
  const Vector before = values[0];
  Vector g = hn::Mul(LoadFloats(d, gradient + at), All(rule.scale));
  if (rule.l2 != 0) g = hn::MulAdd(before, All(rule.l2), g);
  const Vector after = hn::NegMulAdd(rule.Advance(g, values + 1), All(rule.step_size),
                                     hn::Mul(before, All(rule.shrink)));
  moved = hn::MulAdd(hn::Sub(after, before), hn::Sub(after, before), moved);
  values[0] = after;
#pragma GCC unroll 8
  for (size_t plane = 0; plane < kPlanes; ++plane) hn::StoreU(values[plane], d, planes[plane] + at);
  StoreFloats(after, d, slot + at);
}

template <typename Rule, typename Gradient, typename Slot>
HWY_NOINLINE double UpdateTilesOf(const Rule rule, const UpdateArrays& arrays,
                                  const Gradient* gradient, int64_t tile, UndoRecord& undo) {
  static_assert(Rule::kSchema.IsAllFloat32(), "this loop loads and stores floats");
  constexpr int kPlanes = Rule::kSchema.size();
  constexpr int64_t kTile = UpdateTileElements(Rule::kSchema);
  // These copies stay in registers, whereas any store to the record could change `arrays`.
  float* planes[kPlanes];
#pragma GCC unroll 8
  for (int plane = 0; plane < kPlanes; ++plane) {
    planes[plane] = static_cast<float*>(arrays.planes[plane]);
  }
  Slot* const slot = static_cast<Slot*>(arrays.slot);
  const int64_t count = arrays.count;
  const bool accumulated = arrays.accumulator != nullptr;
  Vector moved = All(0);
  for (int64_t at = 0; at < count; at += kTile, ++tile) {
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) PrefetchTile<kTile>(planes[plane] + at);
    PrefetchTile<kTile>(slot + at);
    if (accumulated) PrefetchTile<kTile>(gradient + at);
    UndoRecord::Tile& saved = undo.saved[tile & 1];
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) {
      SaveTile<kTile>(planes[plane] + at, saved.state + plane * kTile * sizeof(float));
    }
    SaveTile<kTile>(slot + at, saved.gradient);
    MarkBegun(undo, tile);
#pragma GCC unroll 4
    for (size_t i = 0; i < kTile; i += hn::Lanes(Floats())) {
      UpdateVector(rule, planes, gradient, slot, at + i, moved);
    }
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

// The UpdateKernel of a rule, for this target.
template <typename Rule>
double UpdateTiles(const UpdateSettings& settings, const UpdateArrays& arrays, int64_t first_tile,
                   UndoRecord& undo) {
  const Rule rule(settings);
  const FlushSubnormals flush;
  return WithType(arrays.slot_dtype, [&]<typename Slot>(Slot) {
    if (arrays.accumulator != nullptr) {
      return UpdateTilesOf<Rule, float, Slot>(rule, arrays, arrays.accumulator, first_tile, undo);
    }
    return UpdateTilesOf<Rule, Slot, Slot>(rule, arrays, static_cast<const Slot*>(arrays.slot),
                                           first_tile, undo);
  });
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// OFFLOADD_DEFINE_UPDATE_KERNEL ends a rule's file, at global scope. It defines the UpdateKernel
// `kernel`, which runs `Rule` on the best target that the CPU has. Highway sets HWY_ONCE for the
// last target that it compiles.
// clang-format off
#undef OFFLOADD_DISPATCH_KERNEL
#if HWY_ONCE
#define OFFLOADD_DISPATCH_KERNEL(kernel)                                                \
  namespace offloadd {                                                                  \
  HWY_EXPORT(kernel##Impl);                                                             \
  double kernel(const UpdateSettings& settings, const UpdateArrays& arrays,             \
                int64_t first_tile, UndoRecord& undo) {                                 \
    return HWY_DYNAMIC_DISPATCH(kernel##Impl)(settings, arrays, first_tile, undo);      \
  }                                                                                     \
  }
#else
#define OFFLOADD_DISPATCH_KERNEL(kernel)
#endif
#define OFFLOADD_DEFINE_UPDATE_KERNEL(kernel, Rule)                                     \
  namespace offloadd::HWY_NAMESPACE {                                                   \
  double kernel##Impl(const UpdateSettings& settings, const UpdateArrays& arrays,       \
                      int64_t first_tile, UndoRecord& undo) {                           \
    return UpdateTiles<Rule>(settings, arrays, first_tile, undo);                       \
  }                                                                                     \
  }                                                                                     \
  OFFLOADD_DISPATCH_KERNEL(kernel)
// clang-format on

#endif  // KERNELS_UPDATE_LOOP_INL_H_
