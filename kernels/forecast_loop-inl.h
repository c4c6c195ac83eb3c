// The passes that make and complete a forecast. Highway includes this once for each target.
#if defined(KERNELS_FORECAST_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_FORECAST_LOOP_INL_H_
#undef KERNELS_FORECAST_LOOP_INL_H_
#else
#define KERNELS_FORECAST_LOOP_INL_H_
#endif

#include <bit>

#include "hwy/highway.h"
#include "kernels/flush_subnormals.h"
#include "kernels/tiled_state-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

// Where all values from `one` to `other` are finite and round alike to `dtype`, which has 16 bits.
// The upper halves of `weight` receive those bits.
HWY_INLINE hn::Mask<Floats> RoundAlike(Vector one, Vector other, DType dtype, Bits& weight) {
  Bits rival;
  if (dtype == DType::kBFloat16) {  // A tie counts as going either way, which is quicker.
    weight = hn::Add(hn::Min(AsBits(one), AsBits(other)), AllBits(0x7FFF));
    rival = hn::Add(hn::Max(AsBits(one), AsBits(other)), AllBits(0x8000));
  } else {
    const auto rounded = [](Vector value) HWY_ATTR {
      Float16 lanes[16];
      StoreFloats(value, Floats(), lanes);
      return AsBits(LoadFloats(Floats(), reinterpret_cast<const BFloat16*>(lanes)));
    };
    weight = rounded(one);
    rival = rounded(other);
  }
  const auto alike = hn::Eq(hn::ShiftRight<16>(hn::Xor(weight, rival)), AllBits(0));
  return hn::And(hn::IsFinite(hn::Sub(one, other)), hn::RebindMask(Floats(), alike));
}

// A forecast works on so many elements at a time, in three short loops: one applies the lagging
// step, one bounds the next, and one lists what is undecided. In a single loop, each instruction
// would wait for the one before, and the CPU could not see far enough ahead to find other work.
constexpr int64_t kForecastBatch = 512;

// An entry of a forecast's list has the element's bits in each plane, its gradient as fp32, and its
// number as UpdateArrays::place counts.
template <typename Planes>
constexpr size_t kEntryWords = Planes::kPlanes + 2;

// `undecided` has a bit for each of the `count` elements from `begin` on, and zeros after them.
template <typename Planes>
HWY_NOINLINE void ListUndecided(const UpdateArrays& arrays, TypedArray gradient, int64_t begin,
                                const uint64_t* undecided, Forecast& forecast) {
  uint32_t* entry = forecast.list.data() + forecast.list_words;
  size_t room = (forecast.list.size() - forecast.list_words) / kEntryWords<Planes>;
  for (int64_t first = 0; first < kForecastBatch; first += 64) {
    for (uint64_t word = undecided[first / 64]; word != 0; word &= word - 1, --room) {
      if (room == 0) {
        forecast.overflowed = true;
        return;
      }
      const int64_t at = begin + first + std::countr_zero(word);
#pragma GCC unroll 8
      for (int p = 0; p < Planes::kPlanes; ++p) {
        *entry++ = Planes::Bytes(p) == 4 ? BitsOf(static_cast<float*>(arrays.planes[p])[at])
                                         : static_cast<uint16_t*>(arrays.planes[p])[at];
      }
      *entry++ = BitsOf(gradient.ValueAt(at));
      *entry++ = static_cast<uint32_t>(arrays.place + at);
    }
  }
  forecast.list_words = entry - forecast.list.data();
}

// The loops of a forecast, for one call. Each takes the batches in ascending order.
template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
class ForecastPass {
 public:
  ForecastPass(const KernelTask& task, const UpdateArrays& arrays, const Forecast& forecast)
      : arrays_(arrays),
        lags_(task.settings != nullptr),
        lagging_(MakeRule<Rule, kUsual>(lags_ ? *task.settings : forecast.settings)),
        rule_(MakeRule<Rule, kUsual>(forecast.settings)),
        far_scale_(static_cast<float>(forecast.far_scale)),
        moved_state_(arrays, task.averaged),
        bound_state_(arrays, task.averaged) {}

  // Returns the sum of the squares of the changes to the master, by lane.
  HWY_INLINE Vector Move(int64_t begin, int64_t end, bool prefetches_state, int64_t tile,
                         UndoRecord& undo) {
    const TypedArray slot = Of16Bits(arrays_.slot), spare = Of16Bits(arrays_.spare);
    Vector moved = All(0);
    for (int64_t at = begin; at < end; at += kTile, ++tile) {
      if (prefetches_state) moved_state_.Prefetch(at, lags_);
      slot.Prefetch<kTile>(at);
      spare.Prefetch<kTile>(at);
      UndoRecord::Tile& saved = undo.saved[tile & 1];
      if (lags_) moved_state_.Save(at, saved.state);
      slot.Save<kTile>(at, saved.gradient);
      spare.Save<kTile>(at, saved.gradient + kTileElements / 2);
      MarkBegun(undo, tile);
      if (lags_)
        moved_state_.UpdateTile(lagging_, spare, at, moved, [](const auto&, int64_t) HWY_ATTR {});
      slot.Save<kTile>(at, static_cast<uint16_t*>(spare.data) + at);
    }
    return moved;
  }

  HWY_INLINE void Bound(int64_t begin, int64_t end, Forecast& forecast) {
    const TypedArray slot = Of16Bits(arrays_.slot);
    const TypedArray gradient = GradientIn<kUsual>(arrays_, arrays_.spare);
    const bool is_only_loop = arrays_.spare == nullptr;
    uint64_t undecided[kForecastBatch / 64] = {};
    for (int64_t at = begin; at < end; at += kTile) {
      bound_state_.Prefetch(at, lags_);
      if (is_only_loop) {
        gradient.Prefetch<kTile>(at);
        slot.Prefetch<kTile>(at);
      }
      const uint32_t bits = ~BoundTile(gradient, slot, at);
      memcpy(reinterpret_cast<char*>(undecided) + (at - begin) / 8, &bits, kTile / 8);
    }
    ListUndecided<Planes>(arrays_, gradient, begin, undecided, forecast);
  }

 private:
  HWY_INLINE TypedArray Of16Bits(void* data) const {
    const bool is_bfloat16 = kUsual || arrays_.slot_dtype == DType::kBFloat16;
    return {data, is_bfloat16 ? DType::kBFloat16 : DType::kFloat16};
  }

  // Returns a bit for each weight that is decided.
  HWY_INLINE uint32_t BoundTile(TypedArray gradient, TypedArray slot, int64_t at) {
    using Group = VectorGroup<Rule::kSchema.size(), kTile>;
    uint32_t decided = 0;
#pragma GCC unroll 2
    for (int64_t first = 0; first < kTile; first += Group::kElements) {
      Group group;
      bound_state_.Load(rule_, gradient, at + first, group);
      Unrolled<Group::kVectors>([&](int v) HWY_ATTR {
        Vector one, other;
        BoundStep<Planes>(rule_, far_scale_, group.gradient[v], group.noise[v], group.values[v],
                          one, other);
        Bits weight;
        uint64_t mask = 0;
        hn::StoreMaskBits(Floats(), RoundAlike(one, other, slot.dtype, weight),
                          reinterpret_cast<uint8_t*>(&mask));
        const int64_t i = first + v * Group::kLanes;
        decided |= static_cast<uint32_t>(mask) << i;
        StoreUpperHalves(weight, static_cast<uint16_t*>(slot.data) + at + i);
      });
    }
    return decided;
  }

  const UpdateArrays& arrays_;
  const bool lags_;
  const Rule lagging_, rule_;
  const float far_scale_;
  TiledState<Planes, kTile, kUsual> moved_state_, bound_state_;
};

template <typename Rule, typename Planes, int64_t kTile, bool kUsual>
HWY_NOINLINE HWY_FLATTEN double ForecastTiles(const KernelTask& task, const UpdateArrays& arrays,
                                              int64_t tile, UndoRecord& undo) {
  Forecast none = {.overflowed = true};
  Forecast& forecast = task.forecast != nullptr ? *task.forecast : none;
  ForecastPass<Rule, Planes, kTile, kUsual> pass(task, arrays, forecast);
  const FlushSubnormals flush;
  Vector moved = All(0);
  for (int64_t begin = 0; begin < arrays.count; begin += kForecastBatch) {
    const int64_t end = std::min(begin + kForecastBatch, arrays.count);
    if (arrays.spare != nullptr) {
      moved =
          hn::Add(moved, pass.Move(begin, end, forecast.overflowed, tile + begin / kTile, undo));
    }
    if (!forecast.overflowed) pass.Bound(begin, end, forecast);
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), moved));
}

template <typename Rule, typename Planes>
HWY_NOINLINE void CompleteList(const KernelTask& task, const UpdateArrays& arrays) {
  constexpr size_t kWords = kEntryWords<Planes>, kBatch = 32;
  const Rule rule(*task.settings);
  const FlushSubnormals flush;
  PlaceCursor cursor(arrays);
  auto* const slot = static_cast<uint16_t*>(arrays.slot);
  const auto index_in = [first = static_cast<uint32_t>(arrays.place)](
                            std::span<const uint32_t> list, size_t entry) {
    return list[entry * kWords + kWords - 1] - first;
  };
  alignas(64) char memory[Planes::kPlanes][4 * kBatch] = {}, weights[2 * kBatch];
  char* planes[Planes::kPlanes];
  for (int p = 0; p < Planes::kPlanes; ++p) planes[p] = memory[p];
  uint32_t gradients[kBatch] = {}, places[kBatch] = {};
  for (std::span<const uint32_t> list = task.list; !list.empty();) {
    const size_t left = list.size() / kWords, count = std::min(kBatch, left);
    for (size_t e = 0; e < count; ++e) {
      // The memory's latency is most of the cost, so the next batch's is waited for in this one.
      if (e + kBatch < left) __builtin_prefetch(slot + index_in(list, e + kBatch), 1);
      __builtin_prefetch(&list[e * kWords] + 4 * kBatch * kWords);
#pragma GCC unroll 8
      for (int p = 0; p < Planes::kPlanes; ++p) {
        memcpy(memory[p] + e * Planes::Bytes(p), &list[e * kWords + p], Planes::Bytes(p));
      }
      gradients[e] = list[e * kWords + Planes::kPlanes];
      places[e] = cursor.PlaceOf(index_in(list, e));
    }
    for (size_t e = 0; e < count; e += hn::Lanes(Floats())) {
      Vector values[Rule::kSchema.size()];
      Planes::Load(planes, static_cast<int64_t>(e), values);
      Step<Planes>(rule, AsFloats(hn::LoadU(Words(), gradients + e)),
                   rule.noise.For(hn::LoadU(Words(), places + e)), values);
      TypedArray{weights, arrays.slot_dtype}.Store({values[0]}, static_cast<int64_t>(e));
    }
    for (size_t e = 0; e < count; ++e) {
      // The padding of a partial tile may have been listed too.
      const uint32_t index = index_in(list, e);
      if (index < arrays.count) memcpy(slot + index, weights + 2 * e, 2);
    }
    list = list.subspan(count * kWords);
  }
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERNELS_FORECAST_LOOP_INL_H_
