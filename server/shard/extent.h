// The memory and files of tensors that were added to a shard together.
#ifndef SERVER_SHARD_EXTENT_H_
#define SERVER_SHARD_EXTENT_H_

#include <cstdint>
#include <memory>

#include "server/shard/array.h"
#include "server/shard/layout.h"
#include "server/shard/spare_memory.h"

namespace offloadd {

// What decides where a shard's arrays go.
struct Placement {
  wire::Storage storage = wire::STORAGE_RAM;
  int64_t room = 0;  // The RAM that STORAGE_AUTO may take.
  uint64_t seed = 0;
  const UpdateRule* rule = nullptr;
};

// Owns its records, exchange buffer and stores, and their share of the budget. The ExtentList and
// the layouts of readers share it. Its const methods are thread-safe, but for those about the spare
// memory. All others need the shard's lock, and touch nothing that a reader uses.
class Extent {
 public:
  // Checks `add` against `layout`, and admits and allocates it. A failure leaves nothing behind.
  static StatusOr<std::shared_ptr<Extent>> Create(const wire::Add& add, const Layout& layout,
                                                  bool accumulate, Placement placement,
                                                  Resources& resources);
  static StatusOr<std::shared_ptr<Extent>> Recover(int64_t id, const ShardRecord& shard,
                                                   const wire::Open& open, Resources& resources);

  // Adds its tensors, segments, chunks and blocks to the end of `layout`.
  static void Append(const std::shared_ptr<Extent>& extent, Layout& layout);

  int64_t id() const { return records_.id(); }
  ExtentRecord& record() const { return *records_.At<ExtentRecord>(0); }
  const wire::Add& description() const { return description_; }
  int64_t number() const { return number_; }  // How many come before it.
  Store& state() const { return state_->store(); }
  Store& sums() const { return sums_->store(); }

  const Region& exchange() const { return exchange_; }

  // Replaces the exchange buffer by one that no client has. After a failure it holds zeros.
  Status RenewExchange(Resources& resources);

  // Takes what it uses from `placement.room`. A failure changes nothing.
  Status AddSums(Placement& placement, Resources& resources);
  void DropSums();

  // Null if it has none. It must not be dropped while any chunk lags or has been moved there.
  SpareMemory* spare() const { return spare_.get(); }
  SpareMemory::Size spare_size() const {
    return {description_.exchange_bytes(), chunks_, elements_};
  }
  Status AddSpare(Resources& resources);
  void DropSpare();

  // Whether its state is in RAM, and nearly all its slots have 16 bits.
  bool SuitsEarlyUpdate() const {
    return disk_bytes() == 0 && parameters_ > 0 && wide_parameters_ * 20 <= parameters_;
  }

  // The chunk's number within the extent.
  int64_t IndexOf(const Chunk& chunk) const {
    return chunk.record - records_.At<ChunkRecord>(offsets_.chunks);
  }

  // Without the spare memory.
  int64_t memory_bytes() const { return Budget::BytesOf(grant_) + Budget::BytesOf(sums_grant_); }
  int64_t disk_bytes() const;

 private:
  struct Offsets {  // Into the records.
    int64_t blocks, state_places, sum_places, steps, slots, chunks, add;
  };

  void Measure(const wire::Add& add);
  int64_t FixedBytes(const wire::Add& add) const;
  Status Allocate(const wire::Add& add, Split state, const Split* sums, Resources& resources);
  Status CreateSums(Split split, Resources& resources);
  Array::FileIndex FileIndexAt(int64_t offset) const;

  Budget::Grant grant_, sums_grant_;
  wire::Add description_;
  uint64_t seed_ = 0;
  int64_t number_ = 0;
  int64_t parameters_ = 0, wide_parameters_ = 0;  // The second have fp32 slots.
  int64_t elements_ = 0;                          // With the padding between segments.
  int64_t chunks_ = 0;
  Offsets offsets_ = {};
  KeptRegion records_;
  KeptRegion exchange_;
  std::unique_ptr<Array> state_, sums_;
  std::unique_ptr<SpareMemory> spare_;
};

inline char* SlotOf(const Segment& segment, const Chunk& chunk) {
  return segment.extent->exchange().At<char>(segment.slot_offset +
                                             chunk.offset * SizeOf(segment.dtype));
}

// The extent has spare memory.
inline char* SpareSlotOf(const Segment& segment, const Chunk& chunk) {
  return segment.extent->spare()->slots().At<char>(segment.slot_offset +
                                                   chunk.offset * SizeOf(segment.dtype));
}

}  // namespace offloadd

#endif  // SERVER_SHARD_EXTENT_H_
