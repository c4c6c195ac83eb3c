// The memory of tensors that were added to a shard together.
#ifndef SERVER_EXTENT_H_
#define SERVER_EXTENT_H_

#include <memory>
#include <vector>

#include "kernels/dtype.h"
#include "proto/checks.h"
#include "server/budget.h"
#include "server/pool.h"
#include "server/records.h"
#include "storage/store.h"

namespace offloadd {

class Extent;

struct Resources {
  Budget& budget;
  Pool& pool;
};

// Tensor, Segment and Chunk point into their Extent, and are numbered across the shard.
struct Tensor {
  const wire::Tensor* description;
  int64_t* steps;  // A StepCount.
};

struct Segment {
  Extent* extent;
  int64_t tensor;
  DType dtype;  // Of the slot.
  int64_t count;
  char* slot;
  int64_t store_offset;
  int64_t first_chunk, end_chunk;
  SlotRecord* record;
};

// A piece of one segment: the unit of storage and of work.
struct Chunk {
  static constexpr int64_t kElements = 1 << 17;
  int64_t segment;
  int64_t offset;  // In the segment.
  int64_t count;
  ChunkRecord* record;
};

struct Layout {
  std::vector<Tensor> tensors;
  std::vector<Segment> segments;
  std::vector<Chunk> chunks;
};

// Creates a region and touches its pages on all threads.
StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool);

class Extent {
 public:
  // Checks `add`, admits and allocates it, and appends it to `layout`. A failure changes nothing.
  static StatusOr<std::unique_ptr<Extent>> Create(const wire::Add& add, bool accumulate,
                                                  Resources resources, Layout& layout);

  // This must be the last extent of `layout`.
  void RemoveFrom(Layout& layout) const;

  Store& store() { return *store_; }
  const Region& exchange() const { return exchange_; }

  // One float for each element of the store; null until one is set.
  float* accumulator() const { return accumulator_.At<float>(0); }
  int64_t accumulator_bytes() const { return WholePages(elements_ * 4); }
  void set_accumulator(Region region) { accumulator_ = std::move(region); }

  int64_t granted_bytes() const { return Budget::BytesOf(grant_); }

 private:
  Status Allocate(const wire::Add& add, int64_t chunks, bool accumulate, Pool& pool);
  void AppendTo(Layout& layout);

  Budget::Grant grant_;
  wire::Add description_;
  int64_t elements_ = 0;  // With the padding between segments.
  std::unique_ptr<Store> store_;
  Region exchange_;
  Region accumulator_;
  // A StepCount for each tensor, the SlotRecords, the ChunkRecords, then the serialized Add.
  Region records_;
};

}  // namespace offloadd

#endif  // SERVER_EXTENT_H_
