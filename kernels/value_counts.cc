#include "kernels/value_counts.h"

namespace offloadd {

int64_t CountNonFinite(const void* values, DType dtype, int64_t count) {
  return WithType(dtype, [&]<typename T>(T) {
    const uint32_t exponent = BitsOf(Narrow<T>(__builtin_inff()));
    int64_t found = 0;
    for (int64_t i = 0; i < count; ++i) {
      found += (BitsOf(static_cast<const T*>(values)[i]) & exponent) == exponent ? 1 : 0;
    }
    return found;
  });
}

void CountExponents(const float* values, int64_t count, ExponentCounts& counts) {
  // Neighbours mostly share an exponent, and one counter would make each wait for the last.
  ExponentCounts lanes[4] = {};
  for (int64_t i = 0; i < count; ++i) ++lanes[i & 3][(BitsOf(values[i]) >> 23) & 0xFF];
  for (const ExponentCounts& lane : lanes) {
    for (size_t e = 0; e < counts.size(); ++e) counts[e] += lane[e];
  }
}

}  // namespace offloadd
