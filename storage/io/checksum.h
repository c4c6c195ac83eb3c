#ifndef STORAGE_IO_CHECKSUM_H_
#define STORAGE_IO_CHECKSUM_H_

#include <cstdint>
#include <string_view>

namespace offloadd {

// XXH3, 64 bits.
uint64_t Checksum(std::string_view bytes, uint64_t seed = 0);

}  // namespace offloadd

#endif  // STORAGE_IO_CHECKSUM_H_
