#ifndef KERNELS_SCRAMBLE_H_
#define KERNELS_SCRAMBLE_H_

#include <cstdint>

namespace offloadd {

// The finalizer of SplitMix64. Stochastic rounding uses it, so a change would alter results.
constexpr uint64_t Scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

}  // namespace offloadd

#endif  // KERNELS_SCRAMBLE_H_
