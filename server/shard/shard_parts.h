// The parts of a shard that its trainer's requests work on, and the requests that need several of
// them. proto/session.proto says what each request means.
//
// In a step, GradientIntake takes the deliveries, StepLog the Prepare and the Commit, and Updater
// then changes the state. For the early update, Forecaster works between the deliveries, on
// LaggingState and in the memory that SpareKeeper finds. Between steps, ExtentList adds tensors,
// and StateIo reads and writes.
#ifndef SERVER_SHARD_SHARD_PARTS_H_
#define SERVER_SHARD_SHARD_PARTS_H_

#include "server/shard/attachment.h"
#include "server/shard/extent_list.h"
#include "server/shard/gradient_intake.h"
#include "server/shard/leases.h"
#include "server/shard/shard_root.h"
#include "server/shard/spare_keeper.h"
#include "server/shard/state_io.h"
#include "server/shard/step_history.h"
#include "server/shard/step_log.h"
#include "server/shard/step_statistics.h"
#include "server/shard/updater.h"

namespace offloadd {

// Each part refers only to those above it. They have no locks: Shard has the one that guards them.
struct ShardParts {
  // All three outlive it.
  ShardParts(const ShardRoot& root, Leases& leases, StepHistory& history)
      : rule(root.rule()),
        log(root),
        extents(root, log),
        lagging(root, log, extents),
        forecaster(root, log, extents, lagging),
        spares(root, extents, lagging, forecaster),
        gradients(root, log, extents, lagging),
        state(root, log, extents, leases),
        updater(root, log, extents, gradients, lagging, forecaster, leases),
        statistics(root, log, extents, updater, history) {}

  const UpdateRule& rule;
  StepLog log;
  ExtentList extents;
  LaggingState lagging;
  Forecaster forecaster;
  SpareKeeper spares;
  GradientIntake gradients;
  StateIo state;
  Updater updater;
  StepStatistics statistics;
};

// Takes up what an earlier daemon left. It starts no work, and after a failure the parts are only
// fit to be destroyed.
Status RecoverParts(ShardParts& parts);

// These need the last update to be finished. A refused request changes nothing.
Status DeliverGradients(ShardParts& parts, const wire::Deliver& deliver);
Status WriteState(ShardParts& parts, std::span<const wire::Write* const> writes,
                  wire::Reply& reply);
Status ReserveSums(ShardParts& parts, RamShare share);
Status RetractExtent(ShardParts& parts, const wire::Retract& retract);
Status PrepareStep(ShardParts& parts, const wire::Prepare& prepare, wire::Reply& reply);
Status CommitStep(ShardParts& parts, const Attachment& attachment, const wire::Commit& commit,
                  wire::Reply& reply);
Status RestoreStep(ShardParts& parts, const wire::Restore& restore);

// The same. A failure leaves the gradients dropped, and the slots' contents unspecified.
Status RefillSlots(ShardParts& parts, Attachment& attachment, const wire::Open& identity,
                   const wire::RefillSlots& refill, wire::Reply& reply);

// The fields that every reply with a ShardProgress has.
wire::ShardProgress ProgressOf(const ShardParts& parts, const wire::Open& identity);

}  // namespace offloadd

#endif  // SERVER_SHARD_SHARD_PARTS_H_
