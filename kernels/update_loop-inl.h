// The update's pass over memory, which all rules share, and the choice of a pass for each call.
// Highway includes this once for each target.
#if defined(KERNELS_UPDATE_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_UPDATE_LOOP_INL_H_
#undef KERNELS_UPDATE_LOOP_INL_H_
#else
#define KERNELS_UPDATE_LOOP_INL_H_
#endif

#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/forecast_loop-inl.h"
#include "kernels/tiled_state-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
HWY_NOINLINE HWY_FLATTEN double UpdateTiles(const KernelTask& task, const UpdateArrays& arrays,
                                            int64_t tile, UndoRecord& undo) {
  const auto rule = MakeRule<Rule, kUsual>(*task.settings);
  TiledState<Planes, kTile, kUsual> state(arrays, task.averaged);
  const TypedArray slot = {arrays.slot, kUsual ? DType::kBFloat16 : arrays.slot_dtype};
  const TypedArray gradient =
      GradientIn<kUsual>(arrays, arrays.spare != nullptr ? arrays.spare : arrays.slot);
  const bool writes = arrays.writes_weights, overwrites = OverwritesGradient(arrays);
  const bool streams = writes && !overwrites && SizeOf(slot.dtype) == 2 && IsOnCacheLine(slot.data);
  const int64_t count = arrays.count;
  const FlushSubnormals flush;
  Vector moved = All(0);
  for (int64_t at = 0; at < count; at += kTile, ++tile) {
    state.Prefetch(at, true);
    gradient.Prefetch<kTile>(at);
    if (writes && !overwrites && !streams) slot.Prefetch<kTile>(at);
    UndoRecord::Tile& saved = undo.saved[tile & 1];
    state.Save(at, saved.state);
    if (overwrites) slot.Save<kTile>(at, saved.gradient);
    MarkBegun(undo, tile);
    state.UpdateTile(rule, gradient, at, moved, [&](const auto& masters, int64_t i) HWY_ATTR {
      if (writes) streams ? slot.Stream(masters, i) : slot.Store(masters, i);
    });
  }
  if (streams) hwy::FlushStream();
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
double RunOnTiles(const KernelTask& task, const UpdateArrays& arrays, int64_t tile,
                  UndoRecord& undo) {
  return task.kind == KernelTask::Kind::kUpdate
             ? UpdateTiles<Rule, Planes, kTile, kUsual>(task, arrays, tile, undo)
             : ForecastTiles<Rule, Planes, kTile, kUsual>(task, arrays, tile, undo);
}

inline bool IsUsual(const KernelTask& task, const UpdateArrays& arrays) {
  const auto is_usual = [](const UpdateSettings& s) { return s.decoupled || s.weight_decay == 0; };
  return arrays.slot_dtype == DType::kBFloat16 && !task.averaged &&
         (task.settings == nullptr || is_usual(*task.settings)) &&
         (task.forecast == nullptr || is_usual(task.forecast->settings));
}

template <typename Rule, typename Planes, StateFormat kFormat>
double RunInFormat(const KernelTask& task, const UpdateArrays& arrays, int64_t tile,
                   UndoRecord& undo) {
  constexpr int64_t kPlain =
      UpdateTileElements(StoredPlanes(Rule::kSchema, kFormat, false).schema());
  constexpr int64_t kAveraged =
      UpdateTileElements(StoredPlanes(Rule::kSchema, kFormat, true).schema());
  if (task.kind == KernelTask::Kind::kComplete) {
    CompleteList<Rule, Planes>(task, arrays);
    return 0;
  }
  // Rules with fewer states are at the memory's limit without that.
  if constexpr (Rule::kSchema.size() > 2 && HWY_TARGET != HWY_SCALAR) {
    if (IsUsual(task, arrays))
      return RunOnTiles<Rule, Planes, kPlain, true>(task, arrays, tile, undo);
  }
  return task.averaged ? RunOnTiles<Rule, Planes, kAveraged, false>(task, arrays, tile, undo)
                       : RunOnTiles<Rule, Planes, kPlain, false>(task, arrays, tile, undo);
}

// The UpdateKernel of a rule, for this target.
template <typename Rule>
double RunKernel(const KernelTask& task, const UpdateArrays& arrays, int64_t tile,
                 UndoRecord& undo) {
  using enum StateFormat;
  constexpr int kStates = Rule::kSchema.size();
  if constexpr (IsPacked(Rule::kSchema, kCompact)) {
    if (task.format == kCompact)
      return RunInFormat<Rule, PackedPlanes, kCompact>(task, arrays, tile, undo);
  }
  return task.format == kFloat32
             ? RunInFormat<Rule, Float32Planes<kStates>, kFloat32>(task, arrays, tile, undo)
             : RunInFormat<Rule, BFloat16Planes<kStates>, kBFloat16>(task, arrays, tile, undo);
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
  double kernel(const KernelTask& task, const UpdateArrays& arrays,                     \
                int64_t first_tile, UndoRecord& undo) {                                 \
    return HWY_DYNAMIC_DISPATCH(kernel##Impl)(task, arrays, first_tile, undo);          \
  }                                                                                     \
  }
#else
#define OFFLOADD_DISPATCH_KERNEL(kernel)
#endif
#define OFFLOADD_DEFINE_UPDATE_KERNEL(kernel, Rule)                                     \
  namespace offloadd::HWY_NAMESPACE {                                                   \
  double kernel##Impl(const KernelTask& task, const UpdateArrays& arrays,               \
                      int64_t first_tile, UndoRecord& undo) {                           \
    return RunKernel<Rule>(task, arrays, first_tile, undo);                             \
  }                                                                                     \
  }                                                                                     \
  OFFLOADD_DISPATCH_KERNEL(kernel)
// clang-format on

#endif  // KERNELS_UPDATE_LOOP_INL_H_
