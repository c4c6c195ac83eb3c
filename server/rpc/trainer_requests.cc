#include "server/rpc/trainer_requests.h"

#include <fcntl.h>

#include <array>

#include "base/log.h"
#include "base/text.h"

namespace offloadd {
namespace {

Status UnknownRequest() {
  return absl::UnimplementedError("this daemon does not know the request: upgrade it");
}

// For the requests that make a shard grow.
Status WithAdmission(Shard& shard, Admission& admission,
                     absl::FunctionRef<Status(ShardParts&, RamShare)> grow)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.trainer_mutex()) {
  return admission.AdmitShare(shard, [&](RamShare share) {
    shard.trainer_mutex()->AssertHeld();
    return shard.AfterUpdate([&](ShardParts& parts) {
      parts.spares.Settle();
      return grow(parts, share);
    });
  });
}

Status AddExtent(Shard& shard, Admission& admission, const Caller& caller, const wire::Add& add,
                 UniqueFd& exchange_fd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.trainer_mutex()) {
  const int64_t before = shard.Summarize().admissions;
  int fd = -1;
  RETURN_IF_ERROR(WithAdmission(shard, admission, [&](ShardParts& parts, RamShare share) -> Status {
    ASSIGN_OR_RETURN(fd, parts.extents.Add(add, share));
    return {};
  }));
  // If this fails, the client finds no descriptor and retracts.
  if (caller.takes_descriptors) exchange_fd = UniqueFd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  const ShardSummary now = shard.Summarize();
  if (now.admissions == before) return {};
  Log(LabelOf(shard.identity()), " of ", caller.label, " holds ", now.parameters, " parameters in ",
      FormatBytes(now.memory_bytes),
      now.disk_bytes == 0 ? "" : " of RAM and " + FormatBytes(now.disk_bytes) + " on NVMe",
      shard.node() ? absl::StrCat(", on NUMA node ", shard.node().value_or(0)) : "");
  return {};
}

// Whether a request is served while chunks lag, or are moved or forecast. All others find the shard
// as it would be without the early update.
bool KnowsOfEarlyUpdate(const wire::Request& request) {
  switch (request.kind_case()) {
    case wire::Request::kExpect:
    case wire::Request::kShareSpare:
    case wire::Request::kPrepare:
    case wire::Request::kCommit:
    case wire::Request::kRead:
    case wire::Request::kWrite:
    case wire::Request::kWrites:
    case wire::Request::kDescribe:
      return true;
    case wire::Request::kCount:
      return !request.count().set();
    default:
      return false;
  }
}

Status ShareSpareSlots(ShardParts& parts, const wire::ShareSpare& share, UniqueFd& fd) {
  ASSIGN_OR_RETURN(const int slots, parts.spares.Share(share));
  // If this fails, the client finds no descriptor and does without.
  fd = UniqueFd(fcntl(slots, F_DUPFD_CLOEXEC, 0));
  return {};
}

Status ServeAfterUpdate(Shard& shard, ShardParts& parts, const wire::Request& request,
                        wire::Reply& reply, UniqueFd& fd) {
  if (!KnowsOfEarlyUpdate(request)) parts.spares.Settle();
  switch (request.kind_case()) {
    case wire::Request::kExpect:
      return parts.spares.Expect(request.expect(), reply);
    case wire::Request::kShareSpare:
      return ShareSpareSlots(parts, request.share_spare(), fd);
    case wire::Request::kWithdraw:
      return {};  // Settling was all.
    case wire::Request::kPut:
      return parts.extents.Put(request.put());
    case wire::Request::kDiscard:
      parts.gradients.Discard(request.discard());
      return {};
    case wire::Request::kPrepare:
      return PrepareStep(parts, request.prepare(), reply);
    case wire::Request::kCommit:
      return CommitStep(parts, shard.attachment(), request.commit(), reply);
    case wire::Request::kRetract:
      return RetractExtent(parts, request.retract());
    case wire::Request::kRead:
      if (parts.spares.has_any()) parts.lagging.CatchUpAll();
      return parts.state.Read(request.read(), reply);
    case wire::Request::kWrite:
      return WriteState(parts, std::array{&request.write()}, reply);
    case wire::Request::kWrites: {
      const auto& writes = request.writes().writes();
      return WriteState(parts, {writes.data(), static_cast<size_t>(writes.size())}, reply);
    }
    case wire::Request::kCount:
      return parts.state.Count(request.count(), reply);
    case wire::Request::kDescribe:
      return parts.state.Describe(request.describe(), reply);
    case wire::Request::kBeginLoad:
      return parts.state.BeginLoad(request.begin_load());
    case wire::Request::kAbandonLoad:
      return parts.state.AbandonLoad();
    case wire::Request::kRestore:
      return RestoreStep(parts, request.restore());
    case wire::Request::kRefillSlots:
      return RefillSlots(parts, shard.attachment(), shard.identity(), request.refill_slots(),
                         reply);
    default:
      return UnknownRequest();
  }
}

}  // namespace

Status ServeTrainer(Shard& shard, Admission& admission, const Caller& caller,
                    const wire::Request& request, wire::Reply& reply, UniqueFd& exchange_fd) {
  // Over gRPC, a repeated Put could overwrite forecast weights.
  if ((request.has_expect() || request.has_share_spare()) && !caller.takes_descriptors) return {};
  switch (request.kind_case()) {
    case wire::Request::kAwait:
      return shard.Await(request.await(), reply);
    case wire::Request::kGet:
      return shard.Get(request.get(), reply);
    case wire::Request::kDeliver:
      return shard.Deliver(request.deliver());
    case wire::Request::kAdd:
      return AddExtent(shard, admission, caller, request.add(), exchange_fd);
    case wire::Request::kReserve:
      return WithAdmission(shard, admission, ReserveSums);
    case wire::Request::kFetch:  // Only a reader may send it.
    case wire::Request::KIND_NOT_SET:
      return UnknownRequest();
    default:
      return admission.AdmitOverOptional(&shard, [&] {
        shard.trainer_mutex()->AssertHeld();
        return shard.AfterUpdate([&](ShardParts& parts) {
          return ServeAfterUpdate(shard, parts, request, reply, exchange_fd);
        });
      });
  }
}

}  // namespace offloadd
