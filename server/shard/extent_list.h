#ifndef SERVER_SHARD_EXTENT_LIST_H_
#define SERVER_SHARD_EXTENT_LIST_H_

#include <cstdint>
#include <memory>

#include "server/shard/extent.h"
#include "server/shard/shard_root.h"
#include "server/shard/step_log.h"

namespace offloadd {

// With STORAGE_AUTO a shard takes one part in `sharers` of the RAM that is left or soon will be.
struct RamShare {
  int sharers = 1;
  int64_t returning_bytes = 0;
};

// A shard's extents, and the layout of all their tensors. It owns the extents, together with the
// readers that hold a layout.
//
// The records link the extents by their ids. An extent is whole before one store links it, and it
// is unlinked before it is freed. So a kill leaves at worst memfds that nothing leads to, which the
// next daemon drops.
//
// One thread at a time, and no BlockLoop may be running on layout() during a change. A failure
// leaves the list as it was, except where a method says otherwise.
class ExtentList {
 public:
  // Both outlive it.
  ExtentList(const ShardRoot& root, StepLog& log) : root_(root), log_(log) {}

  // Takes up what an earlier daemon left.
  Status Recover();

  const Layout& layout() const { return *layout_; }  // Valid until the next change.
  int64_t size() const { return std::ssize(layout_->extents); }
  bool has_sums() const { return root_.record().accumulating != 0; }
  int64_t memory_bytes() const { return memory_bytes_; }
  int64_t disk_bytes() const { return disk_bytes_; }

  // The layout for a reader. Later changes are made to a copy.
  std::shared_ptr<const Layout> ShareLayout();

  // Returns the exchange buffer's descriptor, which stays the extent's.
  StatusOr<int> Add(const wire::Add& add, RamShare share);

  // Drops the last extent, unless it is among the first `needed`.
  Status Retract(const wire::Retract& retract, int64_t needed);

  // Drops all but the first `count`.
  void Truncate(int64_t count);

  // Gives all extents, and those added later, fp32 sums for their gradients.
  Status AddSums(RamShare share);

  // Replaces the exchange buffers by ones that no client has. A failure may leave them zeroed.
  Status RenewExchangeBuffers();

  // A trainer that cannot map the exchange buffers uses these.
  Status Put(const wire::Put& put);
  Status Get(const wire::Get& get, wire::Reply& reply) const;

 private:
  Placement PlacementFor(RamShare share) const;
  int64_t& LinkAfter(int64_t count) const;
  void CountBytes();
  StatusOr<char*> ExchangeRange(int64_t extent, int64_t offset, int64_t bytes) const;

  const ShardRoot& root_;
  StepLog& log_;
  std::shared_ptr<Layout> layout_ = std::make_shared<Layout>();
  bool layout_is_shared_ = false;
  int64_t memory_bytes_ = 0, disk_bytes_ = 0;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_EXTENT_LIST_H_
