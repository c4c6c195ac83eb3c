// Per-target helpers that the CPU kernels share. Highway includes this once for each target.
#if defined(KERNELS_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERNELS_SIMD_INL_H_
#undef KERNELS_SIMD_INL_H_
#else
#define KERNELS_SIMD_INL_H_
#endif

#include <algorithm>
#include <atomic>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/dtype.h"
#include "kernels/undo.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using Vector = hn::Vec<Floats>;
using Bits = hn::Vec<Words>;

HWY_INLINE Vector All(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Bits AllBits(uint32_t bits) { return hn::Set(Words(), bits); }
HWY_INLINE Bits AsBits(Vector values) { return hn::BitCast(Words(), values); }
HWY_INLINE Vector AsFloats(Bits bits) { return hn::BitCast(Floats(), bits); }

// Calls `each` with 0 to kCount - 1, so that arrays which it indexes can stay in registers.
template <int kCount, typename Each>
HWY_INLINE void Unrolled(Each each) {
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) each(i);
}

HWY_INLINE bool IsOnCacheLine(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % 64 == 0;
}

// The hardware prefetcher stops at each 4 KiB page, and shared memory rarely has larger ones.
constexpr int64_t kPrefetchElements = 512;

template <size_t kElements = kTileElements, typename T>
HWY_INLINE void PrefetchTile(const T* tile) {
  const char* ahead = reinterpret_cast<const char*>(tile + kPrefetchElements);
#pragma GCC unroll 2
  for (size_t byte = 0; byte < kElements * sizeof(T); byte += 64) __builtin_prefetch(ahead + byte);
}

// SIGKILL stops a thread between two instructions, so ordering the compiler is enough.
HWY_INLINE void MarkBegun(UndoRecord& undo, int64_t tile) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref<int64_t>(undo.tiles_begun).store(tile + 1, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

template <size_t kElements = kTileElements, typename T>
HWY_INLINE void SaveTile(const T* HWY_RESTRICT from, void* HWY_RESTRICT to) {
  constexpr size_t kBytes = kElements * sizeof(T);
  const hn::CappedTag<uint8_t, HWY_MIN(kBytes, 64)> d;
#pragma GCC unroll 4
  for (size_t i = 0; i < kBytes; i += hn::Lanes(d)) {
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from) + i), d,
               static_cast<uint8_t*>(to) + i);
  }
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

// On x86, one shuffle does what takes a shuffle and a shift in Highway's terms. The update of the
// smaller formats is limited by its count of instructions.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

HWY_INLINE Vector LoadFloats(Floats d, const BFloat16* from) {
  const __m512i halves = _mm512_castsi256_si512(hn::LoadU(Halves(), &from->bits).raw);
  const __m512i order = hn::ShiftLeft<16>(hn::Iota(Words(), 0)).raw;
  return hn::BitCast(d, Bits{_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, order, halves)});
}

HWY_INLINE void StoreUpperHalves(Bits bits, uint16_t* to) {
  const hn::Repartition<uint16_t, Words> d;
  const auto odd = hn::Add(hn::Add(hn::Iota(d, 0), hn::Iota(d, 0)), hn::Set(d, 1));
  const hn::Vec<decltype(d)> halves = {_mm512_permutexvar_epi16(odd.raw, bits.raw)};
  hn::StoreU(hn::LowerHalf(Halves(), halves), Halves(), to);
}

#else

HWY_INLINE void StoreUpperHalves(Bits bits, uint16_t* to) {
  hn::StoreU(hn::TruncateTo(Halves(), hn::ShiftRight<16>(bits)), Halves(), to);
}

#endif

template <class D>
HWY_INLINE void StoreFloats(hn::Vec<D> v, D d, float* to) {
  hn::StoreU(v, d, to);
}

// Highway 1.0's own conversion truncates.
HWY_INLINE void StoreFloats(Vector v, Floats /*d*/, BFloat16* to) {
  const Bits bits = AsBits(hn::IfThenElse(hn::Eq(v, v), v, AsFloats(AllBits(0x7FC00000))));
  const Bits odd = hn::And(hn::ShiftRight<16>(bits), AllBits(1));
  StoreUpperHalves(hn::Add(hn::Add(bits, AllBits(0x7FFF)), odd), &to->bits);
}

// Highway's fp16 conversions are exact only where the hardware does them.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const Float16* from) {
  const hn::Rebind<hwy::float16_t, D> d16;
  return hn::PromoteTo(d, hn::LoadU(d16, reinterpret_cast<const hwy::float16_t*>(from)));
}

template <class D>
HWY_INLINE void StoreFloats(hn::Vec<D> v, D /*d*/, Float16* to) {
  const hn::Rebind<hwy::float16_t, D> d16;
  hn::StoreU(hn::DemoteTo(d16, v), d16, reinterpret_cast<hwy::float16_t*>(to));
}

#else

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const Float16* from) {
  float lanes[16];
  for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = Widen(from[i]);
  return hn::LoadU(d, lanes);
}

template <class D>
HWY_INLINE void StoreFloats(hn::Vec<D> v, D d, Float16* to) {
  float lanes[16];
  hn::StoreU(v, d, lanes);
  for (size_t i = 0; i < hn::Lanes(d); ++i) to[i] = Narrow<Float16>(lanes[i]);
}

#endif

// A zero-padded copy of a partial tile, so that the tail runs the arithmetic of the body.
template <typename T>
struct PaddedTile {
  PaddedTile(const T* from, int64_t count) { memcpy(values, from, count * sizeof(T)); }
  void CopyTo(T* to, int64_t count) const { memcpy(to, values, count * sizeof(T)); }
  T values[kTileElements] = {};
};

// Calls `change(tile, at, length)` for each tile of `values`, under the undo record. `tile` is
// whole, and `length` of its elements are those of `values` from `at` on.
template <typename Change>
HWY_INLINE void ForEachFloatTile(float* values, int64_t count, UndoRecord& undo, Change change) {
  int64_t tile = std::max<int64_t>(undo.tiles_begun - 1, 0);
  int64_t at = tile * kTileElements;
  if (undo.tiles_begun > 0) {
    std::copy_n(undo.saved[tile & 1].gradient, std::min(kTileElements, count - at), values + at);
  }
  for (; at + kTileElements <= count; at += kTileElements, ++tile) {
    PrefetchTile(values + at);
    SaveTile(values + at, undo.saved[tile & 1].gradient);
    MarkBegun(undo, tile);
    change(values + at, at, kTileElements);
  }
  if (at == count) return;
  PaddedTile padded(values + at, count - at);
  SaveTile(padded.values, undo.saved[tile & 1].gradient);
  MarkBegun(undo, tile);
  change(padded.values, at, count - at);
  padded.CopyTo(values + at, count - at);
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERNELS_SIMD_INL_H_
