// Without Highway, since the client library must not depend on libhwy.
#include "kernels/move.h"

#include <algorithm>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace offloadd {
namespace {

// Small enough that the hash reads what the copy left in the cache.
constexpr int64_t kBlockElements = 1 << 14;

uint64_t HashPlainly(const char* bytes, int64_t size, uint32_t first_word) {
  uint64_t hash = 0;
  const auto words = static_cast<uint32_t>(size / 4);
  for (uint32_t i = 0; i < words; ++i) {
    uint32_t word = 0;
    memcpy(&word, bytes + size_t{i} * 4, 4);
    hash += uint64_t{word} * FingerprintFactor(first_word + i);
  }
  uint32_t rest = 0;
  memcpy(&rest, bytes + size_t{words} * 4, size % 4);
  return hash + uint64_t{rest} * FingerprintFactor(first_word + words);
}

#ifdef __x86_64__
// The same sum. The compiler's own vectors multiply in 64 bits, which is slower than memory.
__attribute__((target("avx2"))) uint64_t HashWithAvx2(const char* bytes, int64_t size,
                                                      uint32_t first_word) {
  using Words = uint32_t __attribute__((vector_size(32)));
  Words factors;
  for (uint32_t i = 0; i < 8; ++i) factors[i] = FingerprintFactor(first_word + i);
  const uint32_t stride = FingerprintFactor(8) - FingerprintFactor(0);
  __m256i sums = _mm256_setzero_si256();
  int64_t at = 0;
  for (; at + 64 <= size; at += 64) {
    __builtin_prefetch(bytes + at + 2048);
    for (const int half : {0, 32}) {
      const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + at + half));
      const auto by = reinterpret_cast<__m256i>(factors);
      sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, by));
      sums = _mm256_add_epi64(
          sums, _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(by, 32)));
      factors += stride;
    }
  }
  uint64_t hash = HashPlainly(bytes + at, size - at, first_word + at / 4);
  for (int lane = 0; lane < 4; ++lane) hash += sums[lane];
  return hash;
}
#endif

uint64_t Hash(const char* bytes, int64_t size, uint32_t first_word) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return HashWithAvx2(bytes, size, first_word);
#endif
  return HashPlainly(bytes, size, first_word);
}

template <typename From, typename To>
void Convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(to, from, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = Narrow<To>(Widen(from[i]));
  }
}

template <typename From, typename To>
void MoveTyped(const Move& move) {
  const auto* from = static_cast<const From*>(move.from);
  auto* to = static_cast<To*>(move.to);
  if (move.fingerprint == nullptr) return Convert(from, to, move.count);
  const auto* result = static_cast<const char*>(to == nullptr ? move.from : move.to);
  constexpr int64_t kSize = sizeof(To);
  for (int64_t at = 0; at < move.count; at += kBlockElements) {
    const int64_t count = std::min(kBlockElements, move.count - at);
    if (to != nullptr) Convert(from + at, to + at, count);
    *move.fingerprint += Hash(result + at * kSize, count * kSize, at * kSize / 4);
  }
}

}  // namespace

void MoveOnHost(const Move& move, DType from, DType to) {
  if (move.count == 0) return;
  WithType(from, [&]<typename From>(From) {
    WithType(to, [&]<typename To>(To) { MoveTyped<From, To>(move); });
  });
}

int64_t MergeWeights(const void* weights, DType dtype, int64_t count, float* master) {
  return WithType(dtype, [&]<typename T>(T) {
    const auto* typed = static_cast<const T*>(weights);
    int64_t replaced = 0;
    for (int64_t i = 0; i < count; ++i) {
      const bool edited = BitsOf(Narrow<T>(master[i])) != BitsOf(typed[i]);
      master[i] = edited ? Widen(typed[i]) : master[i];
      replaced += edited ? 1 : 0;
    }
    return replaced;
  });
}

}  // namespace offloadd
