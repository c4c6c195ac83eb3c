// Where master weights, moments and gradient sums live.
#ifndef STORAGE_STATE_STORE_H_
#define STORAGE_STATE_STORE_H_

#include <algorithm>
#include <functional>
#include <memory>

#include "kernels/state_schema.h"
#include "storage/state/region.h"

namespace offloadd {

// A store has the planes of a schema, all zero at first, and is cut across them into blocks.
struct StoreShape {
  static constexpr int64_t kBlockElements = 1 << 17;
  static constexpr int64_t kAlignment = 16;

  int64_t blocks() const { return RoundUp(elements, kBlockElements) / kBlockElements; }
  int64_t ElementsIn(int64_t block) const {
    return std::min(kBlockElements, elements - block * kBlockElements);
  }
  int64_t BytesIn(int64_t block) const { return schema.element_bytes() * ElementsIn(block); }
  int64_t bytes() const { return schema.element_bytes() * elements; }

  StateSchema schema;
  int64_t elements = 0;  // In each plane. A multiple of kAlignment.
};

// One block, in memory for as long as a copy of the page lives.
struct Page {
  // For a plane whose encoding is fp32.
  float* plane(int64_t index) const { return static_cast<float*>(planes[index]); }

  PlanePointers planes = {};  // At the block's first element.
  // These are the stored values themselves: a change counts at once, and a kill can tear it.
  // Otherwise they are a copy, and Store::Keep takes all of a change or none.
  bool in_place = false;
  int64_t stamp = 0;  // Of a copy: what the last Keep of its block was given.
  std::shared_ptr<void> hold;
};

// Thread-safe. Each callback runs once, inside the call or later on a worker. Failures are
// kDataLoss. A page must be let go without waiting for another of the same store.
class Store {
 public:
  using Loaded = std::function<void(StatusOr<Page>)>;
  using Kept = std::function<void(Status)>;

  virtual ~Store() = default;

  // Without `contents` the values are unspecified, for a caller that will set all that it uses.
  virtual void Load(int64_t block, bool contents, Loaded then) = 0;

  // Must follow every change to a page, which must live until `then` has run.
  virtual void Keep(int64_t block, const Page& page, int64_t stamp, Kept then) = 0;

  // A hint that the blocks from `first` on are wanted next.
  virtual void ReadAhead(int64_t /*first*/) {}
};

// In RAM the planes lie one after another, so that an update reads each as one long stream. A gap
// keeps them from being a power of two apart, which halves the speed of some CPUs' caches.
inline int64_t RamStride(StoreShape shape) {
  return shape.blocks() > 1 ? RoundUp(shape.elements, 1024) + 1360 : shape.elements;
}
inline int64_t RamBytes(StoreShape shape) {
  return shape.schema.element_bytes() * RamStride(shape);
}

// `data` has RamBytes(shape), and outlives the store.
std::unique_ptr<Store> NewRamStore(StoreShape shape, char* data);

// Spreads `ram_blocks` evenly among the others, so that a pass keeps both stores busy throughout.
struct Split {
  // Keeps in RAM as many blocks as fit in `room_bytes` beside the disk's buffers.
  static Split Fitting(StoreShape shape, int64_t room_bytes);

  StoreShape ram() const;
  StoreShape disk() const { return {whole.schema, whole.elements - ram().elements}; }

  StoreShape whole;
  int64_t ram_blocks = 0;
};

// A part that has no blocks is null.
std::unique_ptr<Store> JoinStores(Split split, std::unique_ptr<Store> ram,
                                  std::unique_ptr<Store> disk);

}  // namespace offloadd

#endif  // STORAGE_STATE_STORE_H_
