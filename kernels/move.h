// Packing and unpacking: copies that may change the element type and may take a fingerprint.
#ifndef KERNELS_MOVE_H_
#define KERNELS_MOVE_H_

#include <cstdint>

#include "kernels/dtype.h"

namespace offloadd {

// Arrays are aligned to their element and do not overlap.
struct Move {
  const void* from = nullptr;
  void* to = nullptr;  // Null: only take the fingerprint. The two dtypes must then be equal.
  int64_t count = 0;
  // Unless null, a hash of the converted elements and their positions is added to it. Changing one
  // element always changes the hash. Hashes from the CPU and from CUDA are not comparable.
  uint64_t* fingerprint = nullptr;
};

// The odd multiplier of the word at `index` in a fingerprint.
OFFLOADD_INLINE uint32_t FingerprintFactor(uint32_t index) { return (index * 0x9E3779B2U) | 1U; }

void MoveOnHost(const Move& move, DType from, DType to);

// Replaces master[i] by weights[i] where rounding master[i] does not give that weight, so that
// weights which were not edited keep the master's precision. Returns how many it replaced.
int64_t MergeWeights(const void* weights, DType dtype, int64_t count, float* master);

}  // namespace offloadd

#endif  // KERNELS_MOVE_H_
