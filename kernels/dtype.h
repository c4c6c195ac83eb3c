// Element types and their scalar conversions, for both host and CUDA code.
#ifndef KERNELS_DTYPE_H_
#define KERNELS_DTYPE_H_

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define OFFLOADD_INLINE __host__ __device__ inline
#else
#define OFFLOADD_INLINE inline
#endif

namespace offloadd {

// The numbers are those of the wire contract and the C API.
enum class DType : int32_t { kFloat32 = 1, kBFloat16 = 2, kFloat16 = 3 };

constexpr bool IsDType(int64_t number) { return number >= 1 && number <= 3; }
constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr const char* NameOf(DType dtype) {
  if (dtype == DType::kFloat32) return "float32";
  return dtype == DType::kBFloat16 ? "bfloat16" : "float16";
}

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `fn` with a value of the element type of `dtype`.
template <typename Fn>
decltype(auto) WithType(DType dtype, Fn fn) {
  if (dtype == DType::kBFloat16) return fn(BFloat16{});
  if (dtype == DType::kFloat16) return fn(Float16{});
  return fn(float{});
}

OFFLOADD_INLINE uint32_t BitsOf(BFloat16 x) { return x.bits; }
OFFLOADD_INLINE uint32_t BitsOf(Float16 x) { return x.bits; }
OFFLOADD_INLINE uint32_t BitsOf(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}
OFFLOADD_INLINE float FloatOfBits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

OFFLOADD_INLINE float Widen(float x) { return x; }
OFFLOADD_INLINE float Widen(BFloat16 x) { return FloatOfBits(BitsOf(x) << 16); }
OFFLOADD_INLINE float Widen(Float16 x) {
  const uint32_t sign = (BitsOf(x) & 0x8000) << 16;
  const uint32_t rest = BitsOf(x) & 0x7FFF;
  if (rest >= 0x7C00) return FloatOfBits(sign | 0x7F800000 | (rest << 13));
  if (rest >= 0x0400) return FloatOfBits(sign | ((rest << 13) + (112 << 23)));
  return FloatOfBits(sign | BitsOf(static_cast<float>(rest) * 0x1p-24F));
}

// Rounds to nearest, ties to even, as PyTorch does. A NaN stays a NaN.
template <typename T>
OFFLOADD_INLINE T Narrow(float x);

template <>
OFFLOADD_INLINE float Narrow<float>(float x) {
  return x;
}

template <>
OFFLOADD_INLINE BFloat16 Narrow<BFloat16>(float x) {
  const uint32_t bits = BitsOf(x);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
}

template <>
OFFLOADD_INLINE Float16 Narrow<Float16>(float x) {
  const uint32_t sign = (BitsOf(x) >> 16) & 0x8000;
  const uint32_t rest = BitsOf(x) & 0x7FFFFFFF;
  uint32_t half = 0;
  if (rest >= (143U << 23)) {
    half = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (rest < (113U << 23)) {
    // Subnormal: adding 0.5 leaves a unit of 2^-24 in the last place, and the adder rounds.
    half = BitsOf(FloatOfBits(rest) + 0.5F) - BitsOf(0.5F);
  } else {
    half = (rest - (112U << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | half)};
}

}  // namespace offloadd

#endif  // KERNELS_DTYPE_H_
