#ifndef SERVER_SHARD_SPARE_MEMORY_H_
#define SERVER_SHARD_SPARE_MEMORY_H_

#include <cstdint>
#include <memory>
#include <span>

#include "server/runtime/resources.h"
#include "server/shard/records.h"

namespace offloadd {

// What the early update needs for one extent, which can do without it: a second exchange buffer of
// "spare slots", and for each chunk a record and a forecast's list. A trainer may get the slots,
// but never the rest. This class owns both memfds and their share of the budget.
//
// Any thread may use it, each for other chunks. A failure to make one leaves nothing behind.
class SpareMemory {
 public:
  struct Size {
    int64_t bytes() const;

    int64_t exchange_bytes, chunks, elements;  // The extent's.
  };

  static StatusOr<std::unique_ptr<SpareMemory>> Create(Size size, Resources& resources);
  static StatusOr<std::unique_ptr<SpareMemory>> Recover(int64_t id, Size size,
                                                        Resources& resources);

  int64_t id() const { return records_.id(); }
  SpareRecord& record() const { return *records_.At<SpareRecord>(0); }
  const Region& slots() const { return slots_; }
  int64_t memory_bytes() const { return Budget::BytesOf(grant_); }

  // Chunks and elements are counted from the start of the extent.
  StageRecord& StageOf(int64_t chunk) const;
  std::span<uint32_t> ListOf(int64_t chunk, int64_t first_element, int64_t count) const;

 private:
  Size size_ = {};
  Budget::Grant grant_;
  KeptRegion records_, slots_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_SPARE_MEMORY_H_
