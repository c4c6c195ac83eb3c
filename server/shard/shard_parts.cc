#include "server/shard/shard_parts.h"

#include <algorithm>

namespace offloadd {
namespace {

// Those that neither a Retract nor a take-over drops.
int64_t NeededExtents(const ShardParts& parts) {
  return std::max(parts.log.used_extents(), parts.state.load().extents());
}

}  // namespace

Status RecoverParts(ShardParts& parts) {
  RETURN_IF_ERROR(parts.state.Recover());
  RETURN_IF_ERROR(parts.log.Recover());
  RETURN_IF_ERROR(parts.extents.Recover());
  parts.log.RecoverAdmission(parts.extents.layout());
  parts.spares.Recover();
  parts.lagging.Recover();
  return {};
}

Status DeliverGradients(ShardParts& parts, const wire::Deliver& deliver) {
  parts.forecaster.MakeWayFor(deliver);
  RETURN_IF_ERROR(parts.gradients.Deliver(deliver));
  parts.forecaster.NoteDelivery(deliver);
  return {};
}

// An edit to one tensor costs only that tensor its forecast.
Status WriteState(ShardParts& parts, std::span<const wire::Write* const> writes,
                  wire::Reply& reply) {
  if (parts.spares.has_any()) parts.lagging.CatchUpAll();
  for (const wire::Write* write : writes) {
    const int64_t segment = write->segment();
    if (segment >= 0 && segment < std::ssize(parts.extents.layout().segments))
      parts.forecaster.Drop(segment, segment + 1);
  }
  return parts.state.Write(writes, reply);
}

// After a kill between the two, the trainer sends the request again, and the second is repeated.
Status ReserveSums(ShardParts& parts, RamShare share) {
  RETURN_IF_ERROR(parts.extents.AddSums(share));
  return parts.gradients.MoveSlotsToSums();
}

Status RetractExtent(ShardParts& parts, const wire::Retract& retract) {
  RETURN_IF_ERROR(parts.extents.Retract(retract, NeededExtents(parts)));
  parts.spares.Count();
  return {};
}

Status PrepareStep(ShardParts& parts, const wire::Prepare& prepare, wire::Reply& reply) {
  const Layout& layout = parts.extents.layout();
  parts.spares.EndLoan();
  RETURN_IF_ERROR(parts.log.CheckIsNext(prepare));
  RETURN_IF_ERROR(CheckBetas(prepare, parts.rule));
  RETURN_IF_ERROR(parts.state.load().CheckNone());
  RETURN_IF_ERROR(parts.log.Prepare(prepare, layout));
  if (parts.spares.has_any()) parts.forecaster.FinishLagging();
  reply.mutable_sum_squares()->Reserve(static_cast<int>(layout.segments.size()));
  for (const Segment& segment : layout.segments) {
    reply.add_sum_squares(parts.gradients.SumSquaresOf(segment));
  }
  return {};
}

Status CommitStep(ShardParts& parts, const Attachment& attachment, const wire::Commit& commit,
                  wire::Reply& reply) {
  if (commit.epoch() != attachment.epoch()) {
    return OutOfOrder("epoch ", commit.epoch(), " is stale: another trainer has attached");
  }
  if (!parts.log.IsRepeat(commit)) {
    RETURN_IF_ERROR(parts.log.CheckPrepared(commit));
    RETURN_IF_ERROR(parts.state.load().CheckNone());
    RETURN_IF_ERROR(parts.gradients.CheckCommit(commit));
    if (parts.spares.has_any()) parts.lagging.CatchUpAll();
    // The state changes only after the log has the step, so a later daemon can always finish it.
    RETURN_IF_ERROR(parts.log.Commit(commit, parts.extents.layout()));
    parts.updater.Start();
    parts.statistics.NoteStep(parts.gradients);
  }
  reply.set_steps(parts.log.steps());
  reply.set_early(parts.updater.early());
  return {};
}

Status RestoreStep(ShardParts& parts, const wire::Restore& restore) {
  RETURN_IF_ERROR(parts.state.Restore(restore));
  parts.statistics.Forget();
  return {};
}

Status RefillSlots(ShardParts& parts, Attachment& attachment, const wire::Open& identity,
                   const wire::RefillSlots& refill, wire::Reply& reply) {
  if (refill.average() && !parts.rule.averaged) return Invalid("the job keeps no average");
  // First, so that no kill leaves weights in a slot that is recorded as holding a gradient.
  parts.gradients.DiscardAll();
  parts.spares.EndLoan();
  if (refill.take_over()) {
    parts.spares.DropAll();
    parts.extents.Truncate(NeededExtents(parts));
  }
  if (refill.take_over() && attachment.exposed()) {
    RETURN_IF_ERROR(parts.extents.RenewExchangeBuffers());
    attachment.ClearExposed();  // Last, so that after a kill all of them are renewed again.
  }
  RETURN_IF_ERROR(parts.state.CopyWeightsToSlots(refill.average()));
  *reply.mutable_progress() = ProgressOf(parts, identity);
  parts.log.LoadLastPrepare(*reply.mutable_progress()->mutable_last());
  return {};
}

wire::ShardProgress ProgressOf(const ShardParts& parts, const wire::Open& identity) {
  wire::ShardProgress progress;
  *progress.mutable_open() = identity;
  progress.set_deliveries(parts.gradients.deliveries());
  progress.set_extents(NeededExtents(parts));
  parts.log.Report(progress);
  parts.state.Report(progress);
  return progress;
}

}  // namespace offloadd
