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

// Sets one tile of the sum, and adds its squares to `squares`.
template <bool kAdds, typename T>
HWY_INLINE void SumTile(const T* first, const T* second, float* sum, double* squares) {
  const Floats d;
#pragma GCC unroll 4
  for (size_t i = 0; i < kTileElements; i += hn::Lanes(d)) {
    Vector total = LoadFloats(d, first + i);
    if (kAdds) total = hn::Add(hn::LoadU(d, sum + i), total);
    if (second != nullptr) total = hn::Add(total, LoadFloats(d, second + i));
    hn::StoreU(total, d, sum + i);
  }
  AddSquares(sum, squares);
}

template <bool kAdds, typename T>
HWY_INLINE void SumPartOfTile(const Passes& passes, int64_t at, int64_t length, float* sum,
                              double* squares) {
  const T* first = static_cast<const T*>(passes.first) + at;
  const T* second = passes.second == nullptr ? nullptr : static_cast<const T*>(passes.second) + at;
  if (length == kTileElements) {
    PrefetchTile(first + kPrefetchElements);
    if (second != nullptr) PrefetchTile(second + kPrefetchElements);
    return SumTile<kAdds>(first, second, sum, squares);
  }
  const PaddedTile one(first, length), other(second == nullptr ? first : second, length);
  SumTile<kAdds>(one.values, second == nullptr ? nullptr : other.values, sum, squares);
}

// The old sum is of no use, so stores that bypass the caches save reading it: a third of the time.
template <typename T>
double BeginSumOf(const Passes passes, int64_t count, float* sum) {
  alignas(64) double squares[kTileElements] = {};
  alignas(64) float tile[kTileElements];
  const bool is_aligned = IsOnCacheLine(sum);
  int64_t at = 0;
  for (; at + kTileElements <= count; at += kTileElements) {
    SumPartOfTile<false, T>(passes, at, kTileElements, tile, squares);
#pragma GCC unroll 4
    for (size_t i = 0; i < kTileElements; i += hn::Lanes(Floats())) {
      const Vector values = hn::Load(Floats(), tile + i);
      is_aligned ? hn::Stream(values, Floats(), sum + at + i)
                 : hn::StoreU(values, Floats(), sum + at + i);
    }
  }
  hwy::FlushStream();
  if (at < count) {
    SumPartOfTile<false, T>(passes, at, count - at, tile, squares);
    std::copy_n(tile, count - at, sum + at);
  }
  return std::accumulate(std::begin(squares), std::end(squares), 0.0);
}

template <typename T>
double AddToSumOf(const Passes passes, int64_t count, float* sum, UndoRecord& undo) {
  alignas(64) double squares[kTileElements] = {};
  const bool resumes = undo.tiles_begun > 0;
  ForEachFloatTile(sum, count, undo, [&](float* tile, int64_t at, int64_t length) HWY_ATTR {
    SumPartOfTile<true, T>(passes, at, length, tile, squares);
  });
  return resumes ? SumSquaresOf(sum, count)
                 : std::accumulate(std::begin(squares), std::end(squares), 0.0);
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

double BeginSumImpl(const Passes& passes, int64_t count, float* sum) {
  return WithType(passes.dtype, [&]<typename T>(T) { return BeginSumOf<T>(passes, count, sum); });
}

double AddToSumImpl(const Passes& passes, int64_t count, float* sum, UndoRecord& undo) {
  return WithType(passes.dtype,
                  [&]<typename T>(T) { return AddToSumOf<T>(passes, count, sum, undo); });
}

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {

HWY_EXPORT(SumSquaresImpl);
HWY_EXPORT(WidenAllImpl);
HWY_EXPORT(NarrowAllImpl);
HWY_EXPORT(BeginSumImpl);
HWY_EXPORT(AddToSumImpl);

double SumSquares(const void* values, DType dtype, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(SumSquaresImpl)(values, dtype, count);
}

void WidenAll(const void* from, DType dtype, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(WidenAllImpl)(from, dtype, count, to);
}

void NarrowAll(const float* from, int64_t count, void* to, DType dtype) {
  HWY_DYNAMIC_DISPATCH(NarrowAllImpl)(from, count, to, dtype);
}

double BeginSum(const Passes& passes, int64_t count, float* sum) {
  return HWY_DYNAMIC_DISPATCH(BeginSumImpl)(passes, count, sum);
}

double AddToSum(const Passes& passes, int64_t count, float* sum, UndoRecord& undo) {
  return HWY_DYNAMIC_DISPATCH(AddToSumImpl)(passes, count, sum, undo);
}

}  // namespace offloadd
#endif
