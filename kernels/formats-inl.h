// Loading and storing vectors of state in each format. Highway includes this once for each target.
#if defined(KERNELS_FORMATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_FORMATS_INL_H_
#undef KERNELS_FORMATS_INL_H_
#else
#define KERNELS_FORMATS_INL_H_
#endif

#include "hwy/highway.h"
#include "kernels/scramble.h"
#include "kernels/simd-inl.h"
#include "kernels/update.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

// The random bits with which an element is rounded in a step. They depend on nothing that a run's
// layout or names could change. Each step has a key of its own, so an element's bits are uniform,
// and independent from step to step. So neighbours need only be spread apart, and not hashed.
class Noise {
 public:
  explicit Noise(const UpdateSettings& s)
      : key_(static_cast<uint32_t>(Scramble(Scramble(s.step) + s.tensor_elements))) {}

  HWY_INLINE Bits For(Bits places) const {
    return hn::Add(hn::Mul(places, AllBits(kStride)), AllBits(key_));
  }

  // For the vector that starts `offset` elements after `place`. Compilers fold the offset's part.
  HWY_INLINE Bits From(int64_t place, size_t offset) const {
    return hn::Add(AllBits(key_ + static_cast<uint32_t>(place) * kStride),
                   hn::Mul(hn::Iota(Words(), offset), AllBits(kStride)));
  }

 private:
  static constexpr uint32_t kStride = 0x9E3779B1;

  uint32_t key_;
};

// Each of the three classes below stands for the planes of kStates states, and has:
//
//   Bytes        what an element takes in each plane
//   Load         decodes a vector of each state
//   RoundMaster  gives the master as it is stored, and never reverses the order of two values
//   Store        encodes a vector of each state, whose master has been through RoundMaster

template <int kStates>
struct Float32Planes {
  static constexpr int kPlanes = kStates;
  static constexpr bool kRoundsAtRandom = false;
  static constexpr int64_t Bytes(int /*plane*/) { return 4; }

  static HWY_INLINE void Load(char* const* planes, int64_t at, Vector* values) {
#pragma GCC unroll 8
    for (int s = 0; s < kStates; ++s) {
      values[s] = hn::LoadU(Floats(), reinterpret_cast<float*>(planes[s]) + at);
    }
  }
  static HWY_INLINE Vector RoundMaster(Vector master, Bits /*noise*/) { return master; }
  static HWY_INLINE void Store(const Vector* values, Bits /*noise*/, char* const* planes,
                               int64_t at) {
#pragma GCC unroll 8
    for (int s = 0; s < kStates; ++s) {
      hn::StoreU(values[s], Floats(), reinterpret_cast<float*>(planes[s]) + at);
    }
  }
};

template <int kStates>
struct BFloat16Planes {
  static constexpr int kPlanes = kStates;
  static constexpr bool kRoundsAtRandom = true;
  static constexpr int64_t Bytes(int plane) { return plane == 0 ? 4 : 2; }

  static HWY_INLINE void Load(char* const* planes, int64_t at, Vector* values) {
    Float32Planes<1>::Load(planes, at, values);
#pragma GCC unroll 8
    for (int s = 1; s < kStates; ++s) {
      values[s] = LoadFloats(Floats(), reinterpret_cast<BFloat16*>(planes[s]) + at);
    }
  }
  static HWY_INLINE Vector RoundMaster(Vector master, Bits /*noise*/) { return master; }
  static HWY_INLINE void Store(const Vector* values, Bits noise, char* const* planes, int64_t at) {
    Float32Planes<1>::Store(values, noise, planes, at);
#pragma GCC unroll 8
    for (int s = 1; s < kStates; ++s) {
      const Bits own = s % 2 == 0 ? hn::ShiftRight<16>(noise) : hn::And(noise, AllBits(0xFFFF));
      StoreUpperHalves(hn::Add(AsBits(values[s]), own),
                       reinterpret_cast<uint16_t*>(planes[s]) + at);
    }
  }
};

// kernels/state_format.h describes these planes.
struct PackedPlanes {
  static constexpr int kPlanes = 2;
  static constexpr bool kRoundsAtRandom = true;
  static constexpr int64_t Bytes(int plane) { return plane == 0 ? 4 : 2; }

  static HWY_INLINE void Load(char* const* planes, int64_t at, Vector* values) {
    const Bits word = hn::LoadU(Words(), reinterpret_cast<uint32_t*>(planes[0]) + at);
    const Vector half = LoadFloats(Floats(), reinterpret_cast<BFloat16*>(planes[1]) + at);
    const Bits code = hn::And(word, AllBits(packed::kCodeMask));
    const Vector unit = AsFloats(UnitBits(AsBits(half)));
    const Bits units = hn::Add(hn::ShiftLeft<packed::kCodeShift>(code), AllBits(packed::kOneBits));
    values[0] = AsFloats(hn::Xor(word, code));
    values[1] = hn::CopySignToAbs(hn::MulSub(AsFloats(units), unit, unit), half);
    values[2] = hn::Abs(half);
  }

  static HWY_INLINE Vector RoundMaster(Vector master, Bits noise) {
    const Bits mask = AllBits(packed::kCodeMask);
    return AsFloats(hn::AndNot(mask, hn::Add(AsBits(master), hn::And(noise, mask))));
  }

  static HWY_INLINE void Store(const Vector* values, Bits noise, char* const* planes, int64_t at) {
    // The bits below the upper 16 are dropped in the end, and do not reach the unit.
    const Bits exp_avg_sq = hn::Add(AsBits(values[2]), hn::ShiftRight<16>(noise));
    const Vector per_unit = AsFloats(hn::Sub(AllBits(2 * packed::kOneBits), UnitBits(exp_avg_sq)));
    const Bits units = AsBits(hn::MulAdd(hn::Abs(values[1]), per_unit, All(1)));
    // Eight random bits, and below them half of the least of those.
    const Bits own = hn::OrAnd(AllBits((1 << (packed::kCodeShift - 9)) - packed::kOneBits),
                               hn::ShiftLeft<packed::kCodeShift - 16>(noise),
                               AllBits(0xFF00 << (packed::kCodeShift - 16)));
    const Bits code = hn::Min(hn::ShiftRight<packed::kCodeShift>(hn::Add(units, own)),
                              AllBits(packed::kCodeMask));
    hn::StoreU(hn::Or(AsBits(values[0]), code), Words(),
               reinterpret_cast<uint32_t*>(planes[0]) + at);
    const Bits half = AsBits(hn::CopySignToAbs(AsFloats(exp_avg_sq), values[1]));
    StoreUpperHalves(half, reinterpret_cast<uint16_t*>(planes[1]) + at);
  }

 private:
  static HWY_INLINE Bits UnitBits(Bits exp_avg_sq) {
    return hn::Add(hn::And(hn::ShiftRight<1>(exp_avg_sq), AllBits(packed::kOneBits)),
                   AllBits(packed::kUnitBias));
  }
};

// Gradients or weights, whose dtype is looked at in each access. That branch costs little beside
// the memory, where a loop for each dtype would triple the time to compile.
struct TypedArray {
  template <typename Use>
  HWY_INLINE auto WithElement(int64_t at, Use use) const {
    if (dtype == DType::kBFloat16) return use(static_cast<BFloat16*>(data) + at);
    if (dtype == DType::kFloat32) return use(static_cast<float*>(data) + at);
    return use(static_cast<Float16*>(data) + at);
  }
  HWY_INLINE float ValueAt(int64_t at) const {
    return WithElement(at, [](const auto* element) { return Widen(*element); });
  }
  template <int kVectors>
  HWY_INLINE void Load(int64_t at, Vector (&to)[kVectors]) const {
    WithElement(at, [&](const auto* from) HWY_ATTR {
      Unrolled<kVectors>(
          [&](int v) HWY_ATTR { to[v] = LoadFloats(Floats(), from + v * hn::Lanes(Floats())); });
    });
  }
  template <int kVectors>
  HWY_INLINE void Store(const Vector (&from)[kVectors], int64_t at) const {
    WithElement(at, [&](auto* to) HWY_ATTR {
      Unrolled<kVectors>(
          [&](int v) HWY_ATTR { StoreFloats(from[v], Floats(), to + v * hn::Lanes(Floats())); });
    });
  }
  // The same, past the caches, so that the old values need not be read. The dtype has 16 bits, the
  // data is aligned to a cache line, and hwy::FlushStream must follow.
  template <int kVectors>
  HWY_INLINE void Stream(const Vector (&from)[kVectors], int64_t at) const {
    constexpr size_t kLanes = hn::MaxLanes(Floats());
    alignas(64) uint16_t rounded[2 * kVectors * kLanes];
    TypedArray{rounded, dtype}.Store(from, 0);
    Unrolled<kVectors>([&](int v) HWY_ATTR {
      hn::Stream(hn::Load(Halves(), rounded + v * kLanes), Halves(),
                 static_cast<uint16_t*>(data) + at + v * kLanes);
    });
  }
  template <int64_t kTile>
  HWY_INLINE void Prefetch(int64_t at) const {
    if (dtype == DType::kFloat32) return PrefetchTile<kTile>(static_cast<float*>(data) + at);
    PrefetchTile<kTile>(static_cast<uint16_t*>(data) + at);
  }
  template <int64_t kTile>
  HWY_INLINE void Save(int64_t at, void* to) const {
    if (dtype == DType::kFloat32) return SaveTile<kTile>(static_cast<float*>(data) + at, to);
    SaveTile<kTile>(static_cast<uint16_t*>(data) + at, to);
  }

  void* data;
  DType dtype;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERNELS_FORMATS_INL_H_
