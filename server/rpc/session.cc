#include "server/rpc/session.h"

#include <fcntl.h>

#include <new>

#include "base/log.h"
#include "server/rpc/parse_cost.h"
#include "server/rpc/trainer_requests.h"

namespace offloadd {
namespace {

constexpr int64_t kMaxOpenBytes = 16 << 10;

// Parsing may add this much to a request without being admitted.
constexpr int64_t kOrdinaryGrowth = 16 << 20;

}  // namespace

StatusOr<Budget::Grant> Session::MakeRoom(int64_t bytes) const {
  if (bytes <= (trains_ ? kOrdinaryRequestBytes : kMaxOpenBytes)) return Budget::Grant();
  if (!trains_) return Invalid("a request of ", bytes, " bytes came before a shard was open");
  // With the few bytes that wrap a Prepare.
  if (const auto shard = shard_.lock();
      shard && bytes <= shard->Summarize().admitted_request_bytes + 16) {
    return Budget::Grant();
  }
  StatusOr<Budget::Grant> grant;
  RETURN_IF_ERROR(registry_.admission().AdmitOverOptional(shard_.lock().get(), [&] {
    grant = registry_.resources().budget.Admit(2 * bytes, "a request", [] { return Status(); });
    return grant.status();
  }));
  return grant;
}

Session::Outcome Session::Handle(std::string_view request, wire::Reply& reply) {
  const int64_t growth = GrowthInParsing(request, *wire::Request::descriptor());
  Outcome outcome;
  const auto handle = [&] {
    if (!request_.ParseFromArray(request.data(), static_cast<int>(request.size()))) {
      outcome.last = true;
      return Invalid("a request could not be parsed");
    }
    return Status();
  };
  Budget& budget = registry_.resources().budget;
  const Status parsed =
      growth <= kOrdinaryGrowth ? handle() : budget.Admit(growth, "a request", handle).status();
  if (parsed.ok()) {
    outcome = Handle(request_, reply);
  } else {
    Refuse(parsed, reply);
  }
  if (!request_.has_put()) request_ = wire::Request();
  return outcome;
}

Session::Outcome Session::Handle(const wire::Request& request, wire::Reply& reply) {
  reply.Clear();
  Outcome outcome;
  Status status;
  try {
    status = Dispatch(request, reply, outcome);
  } catch (const std::bad_alloc&) {
    // The request may be half applied, so this shard goes and the others stay.
    status = absl::DataLossError("the daemon ran out of memory and dropped the job");
    Leave(Registry::LeaveReason::kClosed);
    outcome.last = true;
  }
  if (status.ok()) return outcome;
  Refuse(status, reply);
  return {.reply = true, .last = outcome.last || request.has_put()};
}

void Session::Refuse(const Status& why, wire::Reply& reply) const {
  if (absl::IsResourceExhausted(why) || absl::IsDataLoss(why)) {
    Log("warning: refused ", caller_.label, ": ", why.message());
  }
  reply.Clear();
  reply.set_code(why.raw_code());
  reply.set_error(std::string(why.message()));
}

Status Session::Dispatch(const wire::Request& request, wire::Reply& reply, Outcome& outcome) {
  if (request.has_open()) return Open(request.open(), reply, outcome);
  if (reader_ && request.has_describe()) return reader_->Describe(request.describe(), reply);
  if (reader_ && request.has_fetch()) return reader_->Fetch(request.fetch(), reply);
  if (!trains_) return absl::FailedPreconditionError("the session has no open shard");
  if (request.has_close()) {
    Close(request.close());
    outcome.last = true;
    return {};
  }
  const std::shared_ptr<Shard> shard = shard_.lock();
  if (!shard) return absl::DataLossError("the job was dropped from the daemon, with its state");
  const absl::MutexLock lock(shard->trainer_mutex());
  if (!shard->attachment().IsHeldBy(number_)) return FencedOut();
  if (request.has_commit() && !registry_.shutdown().AllowsCommit()) {
    outcome = {.reply = false, .last = true};  // The next daemon gets it again.
    return {};
  }
  outcome.reply = !request.has_put();
  return ServeTrainer(*shard, registry_.admission(), caller_, request, reply, outcome.fd);
}

Status Session::Open(const wire::Open& open, wire::Reply& reply, Outcome& outcome) {
  if (opened()) return absl::FailedPreconditionError("the session already has a shard");
  if (open.version() < 1 || open.version() > kProtocolVersion || !wire::Mode_IsValid(open.mode())) {
    return Error(absl::StatusCode::kFailedPrecondition, "the library speaks protocol ",
                 open.version(), " and this daemon (", kVersion, ") only up to ", kProtocolVersion,
                 ": upgrade it");
  }
  if (!caller_.MayTrain()) return absl::PermissionDeniedError(kOnlyInspectsMessage);
  reply.set_restarts(registry_.resources().descriptor_store.supervised());
  if (open.mode() == wire::MODE_BORROW) return OpenReader(open, reply, outcome);
  std::shared_ptr<Shard> shard;
  if (open.mode() == wire::MODE_ATTACH) {
    shard = registry_.Attach(open, caller_, number_, reply);
    if (!shard) return {};
    const wire::Open& made = shard->identity();
    if (open.version() < 5 && (made.state_format() != wire::STATE_FORMAT_FP32 || made.averaged())) {
      registry_.Leave(*shard, number_, Registry::LeaveReason::kGone);
      return Invalid(
          "the job has a state_format or an average, which this library does not know: upgrade it");
    }
  } else if (open.mode() == wire::MODE_RECONNECT) {
    ASSIGN_OR_RETURN(shard, registry_.Reconnect(open, caller_, number_));
  } else {
    ASSIGN_OR_RETURN(shard, registry_.Create(open, caller_, number_));
  }
  shard_ = shard;
  trains_ = true;
  const absl::MutexLock lock(
      shard->trainer_mutex());  // The session before may be in its last request.
  reply.set_epoch(shard->attachment().epoch());
  if (!shard->attachment().IsHeldBy(number_)) return FencedOut();
  if (open.mode() == wire::MODE_ATTACH) *reply.mutable_progress() = shard->ProgressForNewTrainer();
  return {};
}

Status Session::OpenReader(const wire::Open& open, wire::Reply& reply, Outcome& outcome) {
  ASSIGN_OR_RETURN(const auto shard, registry_.FindToRead(open, caller_));
  const bool trainer = open.epoch() != 0;  // Its window was admitted with the shard.
  if (!trainer) RETURN_IF_ERROR(CheckDescriptorsFor(Claimant::kNewJob));
  const int64_t bytes = trainer ? 0 : kFetchWindowBytes;
  ASSIGN_OR_RETURN(Budget::Grant grant, registry_.resources().budget.Admit(
                                            bytes, "a read", [] { return Status(); }, bytes));
  ASSIGN_OR_RETURN(auto reader, shard->OpenReader(trainer, *reply.mutable_progress()));
  if (caller_.takes_descriptors) {
    ASSIGN_OR_RETURN(const int window, reader->OpenWindow());
    outcome.fd = UniqueFd(fcntl(window, F_DUPFD_CLOEXEC, 0));
    if (!outcome.fd.valid()) return SystemError(errno, "cannot share a window");
  }
  window_grant_ = std::move(grant);
  reader_ = std::move(reader);
  return {};
}

void Session::Close(const wire::Close& close) {
  if (const auto shard = shard_.lock(); shard && close.keep() && close.clean()) {
    const absl::MutexLock lock(shard->trainer_mutex());
    if (shard->attachment().IsHeldBy(number_)) shard->NoteCleanExit();
  }
  Leave(close.keep() ? Registry::LeaveReason::kDetached : Registry::LeaveReason::kClosed);
}

void Session::Leave(Registry::LeaveReason how) {
  if (const auto shard = std::exchange(shard_, {}).lock()) registry_.Leave(*shard, number_, how);
  trains_ = false;
}

}  // namespace offloadd
