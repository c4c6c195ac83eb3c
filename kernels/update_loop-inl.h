// The passes over memory that all update rules share. Highway includes this once for each target.
#if defined(KERNELS_UPDATE_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_UPDATE_LOOP_INL_H_
#undef KERNELS_UPDATE_LOOP_INL_H_
#else
#define KERNELS_UPDATE_LOOP_INL_H_
#endif

#include <bit>

#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/rule_step-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

// With kUsual, here and below, the compiler knows that the slot is bf16, that there is no average,
// and that no decay is added to the gradient. It also knows whether there are `places`.

template <typename Planes>
struct WithPlaces : Planes {};
template <typename Planes>
inline constexpr bool kHasPlaces = false;
template <typename Planes>
inline constexpr bool kHasPlaces<WithPlaces<Planes>> = true;

// The planes of a call. A local copy keeps them in registers, whereas any store to the undo record
// could change the UpdateArrays.
template <typename Planes, int64_t kTile, bool kUsual>
class TiledState {
 public:
  TiledState(const UpdateArrays& arrays, bool averaged)
      : average_(averaged && !kUsual ? static_cast<float*>(arrays.planes[Planes::kPlanes])
                                     : nullptr),
        place_(arrays.place),
        places_(arrays.places) {
#pragma GCC unroll 8
    for (int p = 0; p < Planes::kPlanes; ++p) planes_[p] = static_cast<char*>(arrays.planes[p]);
  }

  HWY_INLINE void Prefetch(int64_t at, bool with_average) const {
#pragma GCC unroll 8
    for (int p = 0; p < Planes::kPlanes; ++p) PlaneAt(p).template Prefetch<kTile>(at);
    if (with_average && average_ != nullptr) PrefetchTile<kTile>(average_ + at);
  }

  HWY_INLINE void Save(int64_t at, char* to) const {
#pragma GCC unroll 8
    for (int p = 0; p < Planes::kPlanes; ++p) {
      PlaneAt(p).template Save<kTile>(at, to);
      to += kTile * Planes::Bytes(p);
    }
    if (average_ != nullptr) SaveTile<kTile>(average_ + at, to);
  }

  HWY_INLINE void Load(int64_t at, Vector* values) const { Planes::Load(planes_, at, values); }

  HWY_INLINE Bits NoiseAt(const RuleBase& rule, int64_t at, size_t i) const {
    if (kUsual ? kHasPlaces<Planes> : places_ != nullptr) {
      return rule.noise.For(hn::LoadU(Words(), places_ + at + i));
    }
    return rule.noise.From(place_ + at, i);
  }

  // Gives each vector of the new master to `take`, with its index.
  template <typename Rule, typename Take>
  HWY_INLINE void UpdateTile(const Rule& rule, TypedArray gradient, int64_t at, Vector& moved,
                             Take take) const {
#pragma GCC unroll 4
    for (size_t i = 0; i < kTile; i += hn::Lanes(Floats())) {
      Vector values[Rule::kSchema.size()];
      Load(at + i, values);
      const Vector before = values[0];
      const Bits noise = NoiseAt(rule, at, i);
      Step<Planes>(rule, gradient.Load(at + i), noise, values);
      moved = hn::MulAdd(hn::Sub(values[0], before), hn::Sub(values[0], before), moved);
      Planes::Store(values, noise, planes_, at + i);
      if (average_ != nullptr) Blend(values[0], rule.average_rate, average_ + at + i);
      take(values[0], at + i);
    }
  }

 private:
  HWY_INLINE TypedArray PlaneAt(int plane) const {
    return {planes_[plane], Planes::Bytes(plane) == 4 ? DType::kFloat32 : DType::kBFloat16};
  }

  char* planes_[Planes::kPlanes];
  float* average_;
  int64_t place_;
  const uint32_t* places_;
};

template <typename Rule, bool kUsual>
HWY_INLINE Rule MakeRule(const UpdateSettings& settings) {
  Rule rule(settings);
  if (kUsual) rule.l2 = 0;
  return rule;
}

template <bool kUsual>
HWY_INLINE TypedArray GradientIn(const UpdateArrays& arrays, void* otherwise) {
  if (arrays.accumulator == nullptr)
    return {otherwise, kUsual ? DType::kBFloat16 : arrays.slot_dtype};
  return {const_cast<float*>(arrays.accumulator), DType::kFloat32};
}

template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
HWY_NOINLINE double UpdateTiles(const KernelTask& task, const UpdateArrays& arrays, int64_t tile,
                                UndoRecord& undo) {
  const auto rule = MakeRule<Rule, kUsual>(*task.settings);
  const TiledState<Planes, kTile, kUsual> state(arrays, task.averaged);
  const TypedArray slot = {arrays.slot, kUsual ? DType::kBFloat16 : arrays.slot_dtype};
  const TypedArray gradient =
      GradientIn<kUsual>(arrays, arrays.spare != nullptr ? arrays.spare : arrays.slot);
  const bool writes = arrays.writes_weights, overwrites = OverwritesGradient(arrays);
  const int64_t count = arrays.count;
  const FlushSubnormals flush;
  Vector moved = All(0);
  for (int64_t at = 0; at < count; at += kTile, ++tile) {
    state.Prefetch(at, true);
    gradient.Prefetch<kTile>(at);
    if (writes && !overwrites) slot.Prefetch<kTile>(at);
    UndoRecord::Tile& saved = undo.saved[tile & 1];
    state.Save(at, saved.state);
    if (overwrites) slot.Save<kTile>(at, saved.gradient);
    MarkBegun(undo, tile);
    state.UpdateTile(rule, gradient, at, moved, [&](Vector master, int64_t i) HWY_ATTR {
      if (writes) slot.Store(master, i);
    });
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

// Where all values from `one` to `other` are finite and round alike to `dtype`, which has 16 bits.
// `weight` receives those bits.
HWY_INLINE hn::Mask<Floats> RoundAlike(Vector one, Vector other, DType dtype, Bits& weight) {
  const Vector gap = hn::Sub(one, other);
  Bits rival;
  if (dtype == DType::kBFloat16) {  // A tie counts as going either way, which is quicker.
    weight = hn::ShiftRight<16>(hn::Add(hn::Min(AsBits(one), AsBits(other)), AllBits(0x7FFF)));
    rival = hn::ShiftRight<16>(hn::Add(hn::Max(AsBits(one), AsBits(other)), AllBits(0x8000)));
  } else {
    const auto rounded = [](Vector value) HWY_ATTR {
      Float16 lanes[16];
      StoreFloats(value, Floats(), lanes);
      return hn::PromoteTo(Words(), hn::LoadU(Halves(), &lanes[0].bits));
    };
    weight = rounded(one);
    rival = rounded(other);
  }
  return hn::And(hn::Lt(hn::Abs(gap), All(INFINITY)),
                 hn::RebindMask(Floats(), hn::Eq(weight, rival)));
}

// An entry of a forecast's list has a word for each state, the gradient, and the element's number.
template <typename Rule>
constexpr size_t kEntryWords = Rule::kSchema.size() + 2;

// What a forecast has seen of some tiles. Their undecided elements are listed together, since each
// such loop ends in a wrong guess at a branch, which would empty the CPU's queues after every tile.
template <typename Rule>
struct ForecastBatch {
  static constexpr int64_t kElements = 512;

  void List(int64_t count, int64_t first_place, Forecast& forecast) {
    uint32_t* entry = forecast.list.data() + forecast.list_words;
    size_t room = (forecast.list.size() - forecast.list_words) / kEntryWords<Rule>;
    for (int64_t first = 0; first < count; first += 64) {
      uint64_t word = 0;
      memcpy(&word, reinterpret_cast<char*>(undecided) + first / 8, sizeof word);
      if (count - first < 64) word &= (uint64_t{1} << (count - first)) - 1;
      for (; word != 0; word &= word - 1, --room) {
        forecast.overflowed = room == 0;
        if (forecast.overflowed) return;
        const int64_t at = first + std::countr_zero(word);
#pragma GCC unroll 8
        for (const auto& values : seen) *entry++ = BitsOf(values[at]);
        *entry++ = static_cast<uint32_t>(first_place + at);
      }
    }
    forecast.list_words = entry - forecast.list.data();
  }

  alignas(64) float seen[kEntryWords<Rule> - 1][kElements];
  uint16_t undecided[kElements / 16];  // A bit for each.
};

// `first` is the tile's place in the batch.
template <typename Planes, int64_t kTile, bool kUsual, typename Rule>
HWY_INLINE void ForecastTile(const Rule& rule, float far_scale,
                             const TiledState<Planes, kTile, kUsual>& state, TypedArray gradient,
                             TypedArray slot, int64_t at, ForecastBatch<Rule>& batch,
                             int64_t first) {
  constexpr int kStates = Rule::kSchema.size();
  uint32_t decided = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < kTile; i += hn::Lanes(Floats())) {
    Vector values[kStates + 1], one, other;
    state.Load(at + i, values);
    values[kStates] = gradient.Load(at + i);
#pragma GCC unroll 8
    for (int s = 0; s <= kStates; ++s) hn::Store(values[s], Floats(), batch.seen[s] + first + i);
    BoundStep<Planes>(rule, far_scale, values[kStates], state.NoiseAt(rule, at, i), values, one,
                      other);
    Bits weight;
    uint64_t mask = 0;
    hn::StoreMaskBits(Floats(), RoundAlike(one, other, slot.dtype, weight),
                      reinterpret_cast<uint8_t*>(&mask));
    decided |= static_cast<uint32_t>(mask) << i;
    StoreLowHalves(weight, static_cast<char*>(slot.data), at + i);
  }
  const uint32_t undecided = ~decided;
  memcpy(batch.undecided + first / 16, &undecided, kTile / 8);
}

template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
HWY_NOINLINE double ForecastTiles(const KernelTask& task, const UpdateArrays& arrays, int64_t tile,
                                  UndoRecord& undo) {
  const bool lags = task.settings != nullptr, moves = arrays.spare != nullptr;
  Forecast none = {.overflowed = true};
  Forecast& forecast = task.forecast != nullptr ? *task.forecast : none;
  const auto lagging = MakeRule<Rule, kUsual>(lags ? *task.settings : none.settings);
  const auto rule = MakeRule<Rule, kUsual>(forecast.settings);
  const auto far_scale = static_cast<float>(forecast.far_scale);
  const TiledState<Planes, kTile, kUsual> state(arrays, task.averaged);
  const TypedArray slot = {arrays.slot, kUsual ? DType::kBFloat16 : arrays.slot_dtype};
  const TypedArray spare = {arrays.spare, slot.dtype},
                   gradient = GradientIn<kUsual>(arrays, arrays.slot);
  const FlushSubnormals flush;
  Vector moved = All(0);
  ForecastBatch<Rule> batch;
  for (int64_t begin = 0; begin < arrays.count; begin += batch.kElements) {
    const int64_t end = std::min(begin + batch.kElements, arrays.count);
    const bool forecasts = !forecast.overflowed;
    for (int64_t at = begin; at < end; at += kTile, ++tile) {
      state.Prefetch(at, lags);
      gradient.Prefetch<kTile>(at);
      (moves ? spare : slot).Prefetch<kTile>(at);
      if (moves) {
        UndoRecord::Tile& saved = undo.saved[tile & 1];
        if (lags) state.Save(at, saved.state);
        slot.Save<kTile>(at, saved.gradient);
        spare.Save<kTile>(at, saved.gradient + kTileElements / 2);
        MarkBegun(undo, tile);
        if (lags) state.UpdateTile(lagging, spare, at, moved, [](Vector, int64_t) HWY_ATTR {});
        slot.Save<kTile>(at, static_cast<uint16_t*>(spare.data) + at);
      }
      if (forecasts) ForecastTile(rule, far_scale, state, gradient, slot, at, batch, at - begin);
    }
    if (forecasts) batch.List(end - begin, arrays.place + begin, forecast);
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

template <typename Rule, typename Planes>
HWY_NOINLINE void CompleteList(const KernelTask& task, const UpdateArrays& arrays) {
  constexpr size_t kWords = kEntryWords<Rule>, kBatch = 64;
  const Rule rule(*task.settings);
  auto* const slot = static_cast<uint16_t*>(arrays.slot);
  const auto first_place = static_cast<uint32_t>(arrays.place);
  const FlushSubnormals flush;
  uint32_t words[kWords][kBatch] = {}, places[kBatch] = {};
  alignas(64) char weights[2 * kBatch];
  for (std::span<const uint32_t> list = task.list; !list.empty();) {
    const size_t count = std::min(kBatch, list.size() / kWords);
    for (size_t e = 0; e < count; ++e) {
#pragma GCC unroll 8
      for (size_t word = 0; word < kWords; ++word) words[word][e] = list[e * kWords + word];
      const uint32_t index = words[kWords - 1][e] - first_place;
      places[e] = arrays.places != nullptr ? arrays.places[index] : words[kWords - 1][e];
      __builtin_prefetch(slot + index, 1);
    }
    for (size_t e = 0; e < count; e += hn::Lanes(Floats())) {
      Vector values[kWords];
#pragma GCC unroll 8
      for (size_t word = 0; word < kWords; ++word) {
        values[word] = AsFloats(hn::LoadU(Words(), words[word] + e));
      }
      Step<Planes>(rule, values[kWords - 2], rule.noise.For(hn::LoadU(Words(), places + e)),
                   values);
      TypedArray{weights, arrays.slot_dtype}.Store(values[0], static_cast<int64_t>(e));
    }
    for (size_t e = 0; e < count; ++e) {
      // The padding of a partial tile may have been listed too.
      const uint32_t index = words[kWords - 1][e] - first_place;
      if (index < arrays.count) memcpy(slot + index, weights + 2 * e, 2);
    }
    list = list.subspan(count * kWords);
  }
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
    if constexpr (kFormat != StateFormat::kFloat32) {
      if (IsUsual(task, arrays) && arrays.places != nullptr) {
        return RunOnTiles<Rule, WithPlaces<Planes>, kPlain, true>(task, arrays, tile, undo);
      }
    }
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
