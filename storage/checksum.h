#ifndef STORAGE_CHECKSUM_H_
#define STORAGE_CHECKSUM_H_

#include <cstdint>
#include <string_view>

namespace offloadd {

// XXH3, 64 bits.
uint64_t Checksum(std::string_view bytes, uint64_t seed = 0);

}  // namespace offloadd

#endif  // STORAGE_CHECKSUM_H_
