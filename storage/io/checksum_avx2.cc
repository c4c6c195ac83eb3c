// XXH3 once more, for CPUs with AVX2. With SSE2 alone it takes longer than the update.
#include "storage/io/checksum.h"

#ifdef __x86_64__
#include <immintrin.h>

#pragma GCC target("avx2")
#define XXH_INLINE_ALL
#ifndef __clang__  // Which does not know that pragma.
#define XXH_VECTOR XXH_AVX2
#endif
#include <xxhash.h>

namespace offloadd {

uint64_t ChecksumWithAvx2(const char* bytes, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes, size, seed);
}

}  // namespace offloadd
#endif
