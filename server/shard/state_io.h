#ifndef SERVER_SHARD_STATE_IO_H_
#define SERVER_SHARD_STATE_IO_H_

#include <cstdint>
#include <span>

#include "server/shard/extent_list.h"
#include "server/shard/leases.h"
#include "server/shard/open_load.h"
#include "server/shard/shard_root.h"
#include "server/shard/step_log.h"

namespace offloadd {

// A trainer's reads and writes of the state between steps, and its loads of a whole checkpoint.
//
// A write has no undo record. Instead the records say that the state is being overwritten before
// any value changes, and only the last stores of a Restore, or a step, take that back. So after a
// kill a trainer that attaches is told of the damage, and never given a mixture as a whole step.
//
// One thread at a time, and no update may be running. A refused request changes nothing. After the
// failure of a store, which is kDataLoss, a write may be half done.
class StateIo {
 public:
  // All four outlive it.
  StateIo(const ShardRoot& root, StepLog& log, const ExtentList& extents, Leases& leases)
      : root_(root), log_(log), extents_(extents), leases_(leases), load_(root) {}

  // Takes up what an earlier daemon left.
  Status Recover() { return load_.Recover(); }

  Status Read(const wire::Read& read, wire::Reply& reply) const;
  Status Describe(const wire::Describe& describe, wire::Reply& reply) const;

  // Waits at each block for the readers that have not passed it.
  Status Write(std::span<const wire::Write* const> writes, wire::Reply& reply);

  Status Count(const wire::Count& count, wire::Reply& reply);

  Status BeginLoad(const wire::BeginLoad& begin);
  Status AbandonLoad();
  Status Restore(const wire::Restore& restore);
  const OpenLoad& load() const { return load_; }

  // Overwrites every slot with its rounded master, or average. No slot may hold a gradient.
  Status CopyWeightsToSlots(bool average = false);

  // Whether the shard has stepped or was restored.
  bool has_state() const { return log_.sequence() > 0 || root_.record().restored != 0; }

  // Sets the fields that are about writes and loads.
  void Report(wire::ShardProgress& progress) const;

 private:
  const ShardRoot& root_;
  StepLog& log_;
  const ExtentList& extents_;
  Leases& leases_;
  OpenLoad load_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_STATE_IO_H_
