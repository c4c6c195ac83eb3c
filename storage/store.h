// Where master weights and moments live.
#ifndef STORAGE_STORE_H_
#define STORAGE_STORE_H_

#include <array>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "storage/region.h"

namespace offloadd {

// A run of elements in a store. Chunks do not overlap, and each starts at a multiple of kAlignment.
struct ChunkRange {
  static constexpr int64_t kAlignment = 16;
  int64_t offset = 0;
  int64_t count = 0;
};

// Master, exp_avg and exp_avg_sq of one chunk.
using ChunkState = std::array<float*, 3>;

// All elements start at zero. Different chunks may be used from different threads at once.
class Store {
 public:
  virtual ~Store() = default;

  // The arrays are valid during the call to `use`. Only Modify may change them.
  virtual Status Read(ChunkRange chunk, absl::FunctionRef<void(const ChunkState&)> use) = 0;
  virtual Status Modify(ChunkRange chunk, absl::FunctionRef<void(const ChunkState&)> use) = 0;
};

int64_t RamStoreBytes(int64_t elements);

// `region` has RamStoreBytes(elements) bytes.
std::unique_ptr<Store> NewRamStore(Region region, int64_t elements);

}  // namespace offloadd

#endif  // STORAGE_STORE_H_
