#include "storage/io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace offloadd {

uint64_t ChecksumWithAvx2(const char* bytes, size_t size, uint64_t seed);

uint64_t Checksum(std::string_view bytes, uint64_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return ChecksumWithAvx2(bytes.data(), bytes.size(), seed);
#endif
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace offloadd
