#include "server/session.h"

#include "proto/log.h"
#include "proto/text.h"

namespace offloadd {

std::string JobIdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

std::vector<std::shared_ptr<Shard>> Registry::Shards() const {
  const std::lock_guard lock(mutex_);
  return {shards_.begin(), shards_.end()};
}

bool Registry::RetireIfIdle(Seconds first_patience, Seconds patience) {
  const std::lock_guard lock(mutex_);
  retired_ |= shards_.empty() && Clock::now() - idle_since_ > (used_ ? patience : first_patience);
  return retired_;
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
    outcome.last = true;
  }
  if (status.ok()) return outcome;
  if (absl::IsResourceExhausted(status)) Log("refused ", client_, ": ", status.message());
  reply.Clear();
  reply.set_code(status.raw_code());
  reply.set_error(std::string(status.message()));
  return {.reply = true, .last = outcome.last || request.has_put()};
}

Status Session::Dispatch(const wire::Request& request, wire::Reply& reply, Outcome& outcome) {
  if (request.has_open()) return Open(request.open(), reply);
  if (!shard_) return absl::FailedPreconditionError("the session has no open shard");
  switch (request.kind_case()) {
    case wire::Request::kAdd: {
      ASSIGN_OR_RETURN(outcome.fd, shard_->Add(request.add()));
      const ShardSummary summary = shard_->Summarize();
      Log(Label(), " holds ", summary.parameters, " parameters in ",
          FormatBytes(summary.memory_bytes));
      return {};
    }
    case wire::Request::kRetract:
      return shard_->Retract();
    case wire::Request::kReserve:
      return shard_->Reserve();
    case wire::Request::kPut:
      outcome.reply = false;
      return shard_->Put(request.put());
    case wire::Request::kDeliver:
      return shard_->Deliver(request.deliver());
    case wire::Request::kDiscard:
      return shard_->Discard(request.discard());
    case wire::Request::kPrepare:
      return shard_->Prepare(request.prepare(), reply);
    case wire::Request::kCommit:
      return shard_->Commit(request.commit(), reply);
    case wire::Request::kAwait:
      return shard_->Await(request.await(), reply);
    case wire::Request::kGet:
      return shard_->Get(request.get(), reply);
    case wire::Request::kRead:
      return shard_->Read(request.read(), reply);
    case wire::Request::kWrite:
      return shard_->Write(request.write(), reply);
    case wire::Request::kCount:
      return shard_->Count(request.count(), reply);
    case wire::Request::kClose:
      Close("it was closed");
      outcome.last = true;
      return {};
    default:
      return absl::UnimplementedError("this daemon does not know the request: upgrade it");
  }
}

Status Session::Open(const wire::Open& open, wire::Reply& reply) {
  if (shard_) return absl::FailedPreconditionError("the session already has a shard");
  ASSIGN_OR_RETURN(auto shard, Shard::Create(open, client_, registry_.resources()));
  const std::lock_guard lock(registry_.mutex_);
  if (registry_.retired_) return absl::UnavailableError("the daemon is leaving");
  if (registry_.shards_.size() == kMaxSessions) {
    return Error(absl::StatusCode::kResourceExhausted, "the daemon already holds ", kMaxSessions,
                 " shards");
  }
  registry_.shards_.push_back(shard);
  registry_.used_ = true;
  shard_ = std::move(shard);
  reply.set_epoch(shard_->epoch());
  return {};
}

void Session::Close(const char* why) {
  if (!shard_) return;
  Log(Label(), " is freed: ", why);
  {
    const std::lock_guard lock(registry_.mutex_);
    registry_.shards_.remove(shard_);
    registry_.idle_since_ = Clock::now();
  }
  shard_.reset();
}

std::string Session::Label() const {
  const wire::Open& open = shard_->identity();
  return absl::StrCat("job ", JobIdText(open.job_id()), " rank ", open.rank(), " (",
                      Printable(open.program()), ", ", client_, ")");
}

}  // namespace offloadd
