// Plain loops for the compiler to vectorise: the client library must not depend on libhwy.
#include "kernels/move.h"

#include <algorithm>
#include <type_traits>

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define OFFLOADD_CLONES __attribute__((target_clones("default", "avx2", "avx512f")))
#else
#define OFFLOADD_CLONES
#endif

namespace offloadd {
namespace {

// Small enough that the hash reads what the copy left in the cache.
constexpr int64_t kBlockElements = 1 << 14;

OFFLOADD_CLONES uint64_t Hash(const char* bytes, int64_t size, uint32_t first_word) {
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
