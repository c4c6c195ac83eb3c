#include "server/rpc/session.h"

#include <fcntl.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/log.h"

namespace offloadd {
namespace {

constexpr int64_t kMaxOpenBytes = 16 << 10;

// Parsing may add this much to a request without being admitted.
constexpr int64_t kOrdinaryGrowth = 16 << 20;

// A bound on what parsing adds to the bytes themselves: an empty message of two bytes becomes an
// object of over a hundred, and a packed number of one byte takes eight.
int64_t GrowthOf(std::string_view bytes, const google::protobuf::Descriptor& type) {
  using Format = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  int64_t growth = 0;
  for (uint32_t tag = 0, size = 0; (tag = input.ReadTag()) != 0;) {
    growth += 32;
    if (Format::GetTagWireType(tag) == Format::WIRETYPE_START_GROUP) return 64 * std::ssize(bytes);
    if (Format::GetTagWireType(tag) != Format::WIRETYPE_LENGTH_DELIMITED) {
      if (!Format::SkipField(&input, tag)) break;
      continue;
    }
    if (!input.ReadVarint32(&size)) break;
    const std::string_view body = bytes.substr(input.CurrentPosition(), size);
    const auto* field = type.FindFieldByNumber(Format::GetTagFieldNumber(tag));
    if (field != nullptr && field->message_type() != nullptr) {
      growth += 128 + GrowthOf(body, *field->message_type());
    } else if (field != nullptr && field->is_packable()) {
      growth += 16 * std::ssize(body);
    }
    if (!input.Skip(static_cast<int>(size))) break;
  }
  return growth;
}

}  // namespace

StatusOr<Budget::Grant> Session::MakeRoom(int64_t bytes) const {
  if (bytes <= (trains_ ? kOrdinaryRequestBytes : kMaxOpenBytes)) return Budget::Grant();
  if (!trains_) return Invalid("a request of ", bytes, " bytes came before a shard was open");
  // With the few bytes that wrap a Prepare.
  if (const auto shard = shard_.lock(); shard && bytes <= shard->step_bytes() + 16)
    return Budget::Grant();
  return registry_.resources().budget.Admit(2 * bytes, "a request", [] { return Status(); });
}

Session::Outcome Session::Handle(std::string_view request, wire::Reply& reply) {
  const int64_t growth = GrowthOf(request, *wire::Request::descriptor());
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
    Leave(Registry::Parting::kClosed);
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
  const auto turn = shard->TakeTurn();
  if (!shard->tenancy().IsHeldBy(number_)) return absl::FailedPreconditionError(kFencedMessage);
  return Serve(*shard, request, reply, outcome);
}

Status Session::Serve(Shard& shard, const wire::Request& request, wire::Reply& reply,
                      Outcome& outcome) {
  switch (request.kind_case()) {
    case wire::Request::kAdd:
      return Add(shard, request.add(), outcome);
    case wire::Request::kRetract:
      return shard.Retract(request.retract());
    case wire::Request::kReserve:
      return registry_.Share(shard, [&](RamShare share) { return shard.Reserve(share); });
    case wire::Request::kPut:
      outcome.reply = false;
      return shard.Put(request.put());
    case wire::Request::kDeliver:
      return shard.Deliver(request.deliver());
    case wire::Request::kDiscard:
      return shard.Discard(request.discard());
    case wire::Request::kPrepare:
      return shard.Prepare(request.prepare(), reply);
    case wire::Request::kCommit:
      if (registry_.TakesCommits()) return shard.Commit(request.commit(), reply);
      outcome = {.reply = false, .last = true};  // The next daemon gets it again.
      return {};
    case wire::Request::kAwait:
      return shard.Await(request.await(), reply);
    case wire::Request::kGet:
      return shard.Get(request.get(), reply);
    case wire::Request::kRead:
      return shard.Read(request.read(), reply);
    case wire::Request::kWrite:
      return shard.Write(std::array{&request.write()}, reply);
    case wire::Request::kWrites: {
      const auto& writes = request.writes().writes();
      return shard.Write({writes.data(), static_cast<size_t>(writes.size())}, reply);
    }
    case wire::Request::kCount:
      return shard.Count(request.count(), reply);
    case wire::Request::kDescribe:
      return shard.Describe(request.describe(), reply);
    case wire::Request::kBeginLoad:
      return shard.BeginLoad(request.begin_load());
    case wire::Request::kAbandonLoad:
      return shard.AbandonLoad();
    case wire::Request::kRestore:
      return shard.Restore(request.restore());
    case wire::Request::kRefillSlots:
      return shard.RefillSlots(request.refill_slots(), reply);
    default:
      return absl::UnimplementedError("this daemon does not know the request: upgrade it");
  }
}

Status Session::Add(Shard& shard, const wire::Add& add, Outcome& outcome) {
  const int64_t before = shard.Summarize().admissions;
  int fd = -1;
  RETURN_IF_ERROR(registry_.Share(shard, [&](RamShare share) -> Status {
    ASSIGN_OR_RETURN(fd, shard.Add(add, share));
    return {};
  }));
  // If this fails, the client finds no descriptor and retracts.
  if (caller_.takes_descriptors) outcome.fd = UniqueFd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  const ShardSummary now = shard.Summarize();
  if (now.admissions == before) return {};
  Log(LabelOf(shard), " of ", caller_.label, " holds ", now.parameters, " parameters in ",
      FormatBytes(now.memory_bytes),
      now.disk_bytes == 0 ? "" : " of RAM and " + FormatBytes(now.disk_bytes) + " on NVMe",
      shard.node() ? absl::StrCat(", on NUMA node ", shard.node().value_or(0)) : "");
  return {};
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
  if (open.mode() == wire::MODE_BORROW) return Borrow(open, reply, outcome);
  std::shared_ptr<Shard> shard;
  if (open.mode() == wire::MODE_ATTACH) {
    shard = registry_.Attach(open, caller_, number_, reply);
    if (!shard) return {};
  } else if (open.mode() == wire::MODE_RECONNECT) {
    ASSIGN_OR_RETURN(shard, registry_.Reconnect(open, caller_, number_));
  } else {
    ASSIGN_OR_RETURN(shard, registry_.Create(open, caller_, number_));
  }
  shard_ = shard;
  trains_ = true;
  const auto turn = shard->TakeTurn();  // The session before may be in its last request.
  reply.set_epoch(shard->tenancy().epoch());
  if (!shard->tenancy().IsHeldBy(number_)) return absl::FailedPreconditionError(kFencedMessage);
  if (open.mode() == wire::MODE_ATTACH) *reply.mutable_progress() = shard->Stand();
  return {};
}

Status Session::Borrow(const wire::Open& open, wire::Reply& reply, Outcome& outcome) {
  ASSIGN_OR_RETURN(const auto shard, registry_.FindToRead(open, caller_));
  const bool trainer = open.epoch() != 0;  // Its window was admitted with the shard.
  if (!trainer) RETURN_IF_ERROR(CheckDescriptorsFor(Claimant::kNewJob));
  const int64_t bytes = trainer ? 0 : kFetchWindowBytes;
  ASSIGN_OR_RETURN(Budget::Grant grant, registry_.resources().budget.Admit(
                                            bytes, "a read", [] { return Status(); }, bytes));
  ASSIGN_OR_RETURN(auto reader, shard->Lend(trainer, *reply.mutable_progress()));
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
    const auto turn = shard->TakeTurn();
    if (shard->tenancy().IsHeldBy(number_)) shard->NoteCleanExit();
  }
  Leave(close.keep() ? Registry::Parting::kDetached : Registry::Parting::kClosed);
}

void Session::Leave(Registry::Parting how) {
  if (const auto shard = std::exchange(shard_, {}).lock()) registry_.Leave(*shard, number_, how);
  trains_ = false;
}

}  // namespace offloadd
