#ifndef SERVER_SHARD_SHARD_ROOT_H_
#define SERVER_SHARD_SHARD_ROOT_H_

#include <cstdint>
#include <string>

#include "proto/checks.h"
#include "server/runtime/resources.h"
#include "server/shard/records.h"

namespace offloadd {

// The memfd from which a new daemon finds all the others of a shard. It holds the ShardRecord and
// the Open that made the shard. This class owns it and its share of the budget. Any thread may call
// the const methods; records.h says who may write which field of the record.
class ShardRoot {
 public:
  // Both choose the part of `machine` that is nearest to the trainer. A failure of Create leaves
  // nothing behind.
  static StatusOr<ShardRoot> Create(const wire::Open& open, int64_t owner, Resources& machine);
  static StatusOr<ShardRoot> Recover(int64_t id, Resources& machine);

  ShardRecord& record() const { return *region_.At<ShardRecord>(0); }
  const wire::Open& identity() const { return open_; }
  const UpdateRule& rule() const { return RuleOf(open_); }
  Resources& resources() const { return *resources_; }
  int64_t memory_bytes() const { return Budget::BytesOf(grant_); }

  // Call it once the whole shard is recovered. Until then the older daemon could take it back.
  void UpgradeLayout() { Publish(record().layout_version, ShardRecord::kLayoutVersion); }

  // From now on no later daemon finds the shard. The record stays mapped.
  void RemoveFromDescriptorStore() { region_.ticket.reset(); }

 private:
  ShardRoot() = default;

  Resources* resources_ = nullptr;
  wire::Open open_;
  Budget::Grant grant_;
  KeptRegion region_;
};

std::string JobIdText(uint64_t id);

// Names a shard in the log.
std::string LabelOf(const wire::Open& identity);

}  // namespace offloadd

#endif  // SERVER_SHARD_SHARD_ROOT_H_
