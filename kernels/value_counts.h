// Counts values by their binary exponent, for inspection.
#ifndef KERNELS_CENSUS_H_
#define KERNELS_CENSUS_H_

#include <array>

#include "kernels/dtype.h"

namespace offloadd {

int64_t CountNonFinite(const void* values, DType dtype, int64_t count);

// By fp32's biased exponent: the first has zeros and subnormals, and the last what is not finite.
using ExponentCounts = std::array<int64_t, 256>;
inline constexpr int kExponentBias = 127;

// Adds to `counts`.
void CountExponents(const float* values, int64_t count, ExponentCounts& counts);

}  // namespace offloadd

#endif  // KERNELS_CENSUS_H_
