// The arrays of a call, tile by tile. Highway includes this once for each target.
#if defined(KERNELS_TILED_STATE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_TILED_STATE_INL_H_
#undef KERNELS_TILED_STATE_INL_H_
#else
#define KERNELS_TILED_STATE_INL_H_
#endif

#include <algorithm>

#include "hwy/highway.h"
#include "kernels/rule_step-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

// Gives the places of a call's elements, which must be asked for in ascending order.
class PlaceCursor {
 public:
  explicit PlaceCursor(const UpdateArrays& arrays) : first_(arrays.place) {
    if (arrays.runs.empty()) return;
    run_ = &*std::ranges::upper_bound(arrays.runs, first_, {}, &PlaceRun::end);
    EnterRun();
  }

  HWY_INLINE uint32_t PlaceOf(int64_t at) {
    while (at >= end_) NextRun();
    return static_cast<uint32_t>(start_ + at);
  }

  // For the vectors from element `at` on.
  template <int kVectors>
  HWY_INLINE void FillNoise(const Noise& noise, int64_t at, Bits (&bits)[kVectors]) {
    constexpr int64_t kLanes = hn::MaxLanes(Words());
    Unrolled<kVectors>([&](int v) HWY_ATTR { bits[v] = noise.From(start_ + at, v * kLanes); });
    while (HWY_UNLIKELY(at + kVectors * kLanes > end_)) {
      const int64_t earlier = end_ - at;
      NextRun();
      Unrolled<kVectors>([&](int v) HWY_ATTR {
        const auto stays =
            hn::FirstN(Words(), std::clamp<int64_t>(earlier - v * kLanes, 0, kLanes));
        bits[v] = hn::IfThenElse(stays, bits[v], noise.From(start_ + at, v * kLanes));
      });
    }
  }

 private:
  HWY_INLINE void EnterRun() {
    start_ = first_ + run_->shift;
    end_ = run_->end - first_;
  }
  HWY_INLINE void NextRun() {
    ++run_;
    EnterRun();
  }

  const int64_t first_;
  const PlaceRun* run_ = nullptr;
  int64_t start_ = first_;   // The place of element 0, if the run reached back to it.
  int64_t end_ = INT64_MAX;  // The first element after the run.
};

// With kUsual, here and in the loops, the compiler knows that the slot is bf16, that there is no
// average, and that no decay is added to the gradient.

// What a step reads for a few consecutive vectors. Loops load a whole group, then compute, and then
// store. With no branch or store in between, the compiler interleaves the vectors' instructions.
// One vector's alone form so long a chain that they would leave a third of the CPU's units idle.
template <int kStates, int64_t kTile>
struct VectorGroup {
  static constexpr int64_t kLanes = hn::MaxLanes(Floats());
  static constexpr int64_t kVectors = HWY_MIN(2, kTile / kLanes), kElements = kVectors * kLanes;

  HWY_INLINE VectorGroup() {}  // One that the compiler wrote would not be for this SIMD target.

  Vector values[kVectors][kStates], gradient[kVectors];
  Bits noise[kVectors];
};

// The planes of a call. A local copy keeps them in registers, whereas any store to the undo record
// could change the UpdateArrays.
template <typename Planes, int64_t kTile, bool kUsual>
class TiledState {
 public:
  TiledState(const UpdateArrays& arrays, bool averaged)
      : average_(averaged && !kUsual ? static_cast<float*>(arrays.planes[Planes::kPlanes])
                                     : nullptr),
        places_(arrays) {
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

  // Call it with an `at` that ascends.
  template <typename Group>
  HWY_INLINE void Load(const RuleBase& rule, TypedArray gradient, int64_t at, Group& group) {
    if constexpr (Planes::kRoundsAtRandom) {
      places_.FillNoise(rule.noise, at, group.noise);
    } else {
      Unrolled<Group::kVectors>([&](int v) HWY_ATTR { group.noise[v] = AllBits(0); });
    }
    gradient.Load(at, group.gradient);
    Unrolled<Group::kVectors>(
        [&](int v) HWY_ATTR { Planes::Load(planes_, at + v * Group::kLanes, group.values[v]); });
  }

  // Gives each group of the new master's vectors to `take`, with its index.
  template <typename Rule, typename Take>
  HWY_INLINE void UpdateTile(const Rule& rule, TypedArray gradient, int64_t first, Vector& moved,
                             Take take) {
    using Group = VectorGroup<Rule::kSchema.size(), kTile>;
#pragma GCC unroll 2
    for (int64_t at = first; at < first + kTile; at += Group::kElements) {
      Group group;
      Load(rule, gradient, at, group);
      Vector masters[Group::kVectors];
      Unrolled<Group::kVectors>([&](int v) HWY_ATTR {
        const Vector before = group.values[v][0];
        Step<Planes>(rule, group.gradient[v], group.noise[v], group.values[v]);
        masters[v] = group.values[v][0];
        moved = hn::MulAdd(hn::Sub(masters[v], before), hn::Sub(masters[v], before), moved);
      });
      Unrolled<Group::kVectors>([&](int v) HWY_ATTR {
        Planes::Store(group.values[v], group.noise[v], planes_, at + v * Group::kLanes);
      });
      take(masters, at);
      if (average_ == nullptr) continue;
      Unrolled<Group::kVectors>([&](int v) HWY_ATTR {
        Blend(masters[v], rule.average_rate, average_ + at + v * Group::kLanes);
      });
    }
  }

 private:
  HWY_INLINE TypedArray PlaneAt(int plane) const {
    return {planes_[plane], Planes::Bytes(plane) == 4 ? DType::kFloat32 : DType::kBFloat16};
  }

  char* planes_[Planes::kPlanes];
  float* average_;
  PlaceCursor places_;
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

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERNELS_TILED_STATE_INL_H_
