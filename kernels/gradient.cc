#include "kernels/gradient.h"

#include <algorithm>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gradient.cc"
#include "hwy/foreach_target.h"
// Highway's own header must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {
namespace {

// Element i of every tile goes to sums[i], whatever the vector width.
template <typename T>
HWY_INLINE void AddSquares(const T* HWY_RESTRICT tile, double* HWY_RESTRICT sums) {
  const hn::CappedTag<double, 8> d;
  const hn::Rebind<float, decltype(d)> narrow;
#pragma GCC unroll 8
  for (size_t i = 0; i < kTileElements; i += hn::Lanes(d)) {
    const auto x = hn::PromoteTo(d, LoadFloats(narrow, tile + i));
    hn::Store(hn::MulAdd(x, x, hn::Load(d, sums + i)), d, sums + i);
  }
}

template <typename T>
double SumSquaresOf(const T* values, int64_t count) {
  alignas(64) double sums[kTileElements] = {};
  int64_t at = 0;
  for (; at + kTileElements <= count; at += kTileElements) {
    PrefetchTile(values + at + kPrefetchElements);  // Twice as far: this loop is the fastest.
    AddSquares(values + at, sums);
  }
  if (at < count) AddSquares(PaddedTile(values + at, count - at).values, sums);
  return std::accumulate(std::begin(sums), std::end(sums), 0.0);
}

template <typename T>
void WidenAllOf(const T* from, int64_t count, float* to) {
  const Floats d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) hn::StoreU(LoadFloats(d, from + at), d, to + at);
  for (; at < count; ++at) to[at] = Widen(from[at]);
}

template <typename T>
void NarrowAllOf(const float* from, int64_t count, T* to) {
  const Floats d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) StoreFloats(hn::LoadU(d, from + at), d, to + at);
  for (; at < count; ++at) to[at] = Narrow<T>(from[at]);
}

template <typename T>
HWY_INLINE void AccumulateTile(const T* gradient, float* sum, int64_t tile, UndoRecord& undo) {
  SaveTile(sum, undo.saved[tile & 1].gradient);
  MarkBegun(undo, tile);
  const Floats d;
  for (size_t i = 0; i < kTileElements; i += hn::Lanes(d)) {
    hn::StoreU(hn::Add(hn::LoadU(d, sum + i), LoadFloats(d, gradient + i)), d, sum + i);
  }
}

template <typename T>
void AccumulateAll(const T* gradient, int64_t count, float* sum, UndoRecord& undo) {
  int64_t tile = std::max<int64_t>(undo.tiles_begun - 1, 0);
  int64_t at = tile * kTileElements;
  if (undo.tiles_begun > 0) {
    std::copy_n(undo.saved[tile & 1].gradient, std::min(kTileElements, count - at), sum + at);
  }
  for (; at + kTileElements <= count; at += kTileElements, ++tile) {
    PrefetchTile(gradient + at);
    PrefetchTile(sum + at);
    AccumulateTile(gradient + at, sum + at, tile, undo);
  }
  const int64_t rest = count - at;
  if (rest == 0) return;
  PaddedTile padded(sum + at, rest);
  AccumulateTile(PaddedTile(gradient + at, rest).values, padded.values, tile, undo);
  padded.CopyTo(sum + at, rest);
}

}  // namespace

double SumSquaresImpl(const void* values, DType dtype, int64_t count) {
  return WithType(
      dtype, [&]<typename T>(T) { return SumSquaresOf(static_cast<const T*>(values), count); });
}

void WidenAllImpl(const void* from, DType dtype, int64_t count, float* to) {
  WithType(dtype, [&]<typename T>(T) { WidenAllOf(static_cast<const T*>(from), count, to); });
}

void NarrowAllImpl(const float* from, int64_t count, void* to, DType dtype) {
  WithType(dtype, [&]<typename T>(T) { NarrowAllOf(from, count, static_cast<T*>(to)); });
}

void AccumulateImpl(const void* gradient, DType dtype, int64_t count, float* sum,
                    UndoRecord& undo) {
  WithType(dtype, [&]<typename T>(T) {
    AccumulateAll(static_cast<const T*>(gradient), count, sum, undo);
  });
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {

HWY_EXPORT(SumSquaresImpl);
HWY_EXPORT(WidenAllImpl);
HWY_EXPORT(NarrowAllImpl);
HWY_EXPORT(AccumulateImpl);

double SumSquares(const void* values, DType dtype, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(SumSquaresImpl)(values, dtype, count);
}

void WidenAll(const void* from, DType dtype, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(WidenAllImpl)(from, dtype, count, to);
}

void NarrowAll(const float* from, int64_t count, void* to, DType dtype) {
  HWY_DYNAMIC_DISPATCH(NarrowAllImpl)(from, count, to, dtype);
}

void Accumulate(const void* gradient, DType dtype, int64_t count, float* sum, UndoRecord& undo) {
  HWY_DYNAMIC_DISPATCH(AccumulateImpl)(gradient, dtype, count, sum, undo);
}

}  // namespace offloadd
#endif
