#include "server/shard/registry.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/log.h"

namespace offloadd {
namespace {

bool SameSeat(const wire::Open& a, const wire::Open& b) {
  return a.rank() == b.rank() && a.model_parallel_rank() == b.model_parallel_rank();
}

// Each user has names of their own.
bool IsNamesake(Shard& shard, const wire::Open& open, const Caller& caller) {
  return !open.name().empty() && shard.identity().name() == open.name() &&
         shard.tenancy().owner() == caller.user;
}

Status NotYours(uint64_t id) {
  return absl::PermissionDeniedError("job " + JobIdText(id) + " belongs to another user");
}

bool IsInGrace(Shard& shard) {
  return shard.identity().name().empty() && shard.tenancy().cut_off();
}

Status Fenced() { return absl::FailedPreconditionError(kFencedMessage); }

}  // namespace

void Registry::Recover() {
  const std::lock_guard lock(mutex_);
  bool any_left = false;
  for (const int64_t id : resources_.descriptor_store.Roots()) {
    resources_.descriptor_store.Attempt([&] {
      auto shard = Shard::Recover(id, resources_);
      if (shard.ok()) {
        Log(LabelOf(**shard), " was taken over at step ", (*shard)->Summarize().steps,
            (*shard)->interrupted() ? ", whose update is being finished" : "");
        Insert(*std::move(shard));
        return true;
      }
      const bool lost = absl::IsDataLoss(shard.status());
      Log("error: a shard is ",
          lost ? "lost: " : "left for the next daemon: ", shard.status().message());
      any_left |= !lost;
      return lost;
    });
  }
  if (!any_left) resources_.descriptor_store.DropUnclaimed();
}

Registry::Shards Registry::All() const {
  const std::lock_guard lock(mutex_);
  Shards shards;
  for (const Entry& entry : entries_) shards.push_back(entry.shard);
  return shards;
}

void Registry::Insert(std::shared_ptr<Shard> shard) {
  Entry entry = {std::move(shard)};
  for (const Entry& other : entries_) {
    if (other.shard->identity().job_id() == entry.shard->identity().job_id()) {
      entry.sharing = other.sharing;
    }
  }
  entries_.push_back(std::move(entry));
  used_ = true;
}

void Registry::Remove(absl::FunctionRef<bool(Shard&)> goes, const std::string& why, Shards& freed) {
  entries_.remove_if([&](const Entry& entry) {
    if (!goes(*entry.shard)) return false;
    Log(LabelOf(*entry.shard), " is freed: ", why);
    entry.shard->leases().EndAll("the job was freed");
    freed.push_back(entry.shard);
    idle_since_ = Clock::now();
    return true;
  });
}

std::shared_ptr<Shard> Registry::Find(const wire::Open& open) const {
  for (const Entry& entry : entries_) {
    const wire::Open& identity = entry.shard->identity();
    if (identity.job_id() == open.job_id() && SameSeat(identity, open)) return entry.shard;
  }
  return nullptr;
}

Status Registry::MakeWay(const wire::Open& open, const Caller& caller, Shards& freed) {
  if (stopped_) return absl::UnavailableError("the daemon is leaving");
  const auto is_rival = [&](Shard& shard) {
    return IsNamesake(shard, open, caller) && shard.identity().job_id() != open.job_id();
  };
  for (const Entry& entry : entries_) {
    Shard& shard = *entry.shard;
    // One job's ranks may come some over the socket and some over TCP.
    const int64_t owner = shard.tenancy().owner();
    const bool mixed = (owner == Caller::kRemote || caller.user == Caller::kRemote) &&
                       !SameSeat(shard.identity(), open);
    if (shard.identity().job_id() == open.job_id() && owner != caller.user && !mixed) {
      return NotYours(open.job_id());
    }
    if (is_rival(shard) && open.mode() != wire::MODE_REPLACE) {
      return Invalid("a job named ", Quoted(open.name()), " is at step ", shard.Summarize().steps,
                     " on this daemon. Go on with it (resume=True), free it (offloadctl drop ",
                     JobIdText(shard.identity().job_id()), "), or choose another name");
    }
  }
  if (const auto twin = Find(open); twin && open.version() > 1) {
    if (twin->Summarize().parameters > 0) return Invalid("the job already has this shard");
    Remove([&](Shard& shard) { return &shard == twin.get(); }, "it was opened again", freed);
  }
  Remove(is_rival, "a new job has taken its name", freed);
  if (entries_.size() < kMaxShards) return {};
  return Error(absl::StatusCode::kResourceExhausted, "the daemon already holds ", kMaxShards,
               " shards");
}

StatusOr<std::shared_ptr<Shard>> Registry::Create(const wire::Open& open, const Caller& caller,
                                                  int64_t session) {
  RETURN_IF_ERROR(caller.shortage);
  // Twice, so that what it replaces has given back its memory before the new shard asks for any.
  for (std::shared_ptr<Shard> shard;;) {
    {
      Shards freed;
      const std::lock_guard lock(mutex_);
      RETURN_IF_ERROR(MakeWay(open, caller, freed));
      if (shard) {
        shard->tenancy().Admit(session, caller);
        Insert(shard);
        return shard;
      }
    }
    RETURN_IF_ERROR(AdmitAfterGrace(open, [&](int64_t /*bytes_in_grace*/) -> Status {
      ASSIGN_OR_RETURN(shard, Shard::Create(open, caller.user, resources_));
      return {};
    }));
  }
}

StatusOr<std::shared_ptr<Shard>> Registry::Reconnect(const wire::Open& open, const Caller& caller,
                                                     int64_t session) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Shard> shard = Find(open);
  if (!shard) return absl::DataLossError("the daemon no longer has the job");
  if (shard->tenancy().owner() != caller.user) return NotYours(open.job_id());
  if (shard->tenancy().epoch() != open.epoch()) return Fenced();
  shard->tenancy().Readmit(session, caller);
  return shard;
}

std::shared_ptr<Shard> Registry::Attach(const wire::Open& open, const Caller& caller,
                                        int64_t session, wire::Reply& reply) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Shard> found;
  for (const Entry& entry : entries_) {
    if (!IsNamesake(*entry.shard, open, caller)) continue;
    if (entry.shard->Summarize().has_state) reply.set_namesakes(reply.namesakes() + 1);
    if (SameSeat(entry.shard->identity(), open)) found = entry.shard;
  }
  if (found) {
    found->tenancy().Admit(session, caller);
    found->leases().EndAll("another trainer has attached");
    Log(LabelOf(*found), " has a new trainer, ", caller.label);
  }
  return found;
}

StatusOr<std::shared_ptr<Shard>> Registry::FindToRead(const wire::Open& open,
                                                      const Caller& caller) const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Shard> shard = Find(open);
  for (const Entry& entry : entries_) {
    if (open.job_id() == 0 && IsNamesake(*entry.shard, open, caller) &&
        SameSeat(entry.shard->identity(), open))
      shard = entry.shard;
  }
  if (!shard) return absl::DataLossError("the daemon no longer has the job");
  if (!caller.MayManage(shard->tenancy().owner())) return NotYours(open.job_id());
  if (open.epoch() != 0 && open.epoch() != shard->tenancy().epoch()) return Fenced();
  return shard;
}

void Registry::Leave(Shard& shard, int64_t session, Parting how) {
  Shards freed;
  const std::lock_guard lock(mutex_);
  if (!shard.tenancy().IsHeldBy(session) || (stopped_ && how == Parting::kGone)) return;
  if (how == Parting::kGone && shard.identity().name().empty() &&
      shard.tenancy().owner() == Caller::kRemote) {
    shard.tenancy().CutOff();
    return Log(LabelOf(shard), " has lost its connection, and is kept for ", grace().count(), " s");
  }
  if (how == Parting::kClosed || shard.identity().name().empty()) {
    return Remove([&](Shard& other) { return &other == &shard; },
                  how == Parting::kGone ? "its trainer has gone" : "it was closed", freed);
  }
  shard.tenancy().Leave(how == Parting::kDetached);
  Log(LabelOf(shard), " has no trainer, and is kept for ", keep_.count(), " s");
}

StatusOr<int64_t> Registry::Drop(const std::string& id, const Caller& caller, bool force) {
  Shards freed;
  const std::lock_guard lock(mutex_);
  const auto is_it = [&](Shard& shard) { return JobIdText(shard.identity().job_id()) == id; };
  for (const Entry& entry : entries_) {
    if (!is_it(*entry.shard)) continue;
    const Tenancy& tenancy = entry.shard->tenancy();
    if (!caller.MayManage(tenancy.owner())) return NotYours(entry.shard->identity().job_id());
    if (!force && !tenancy.client().empty()) {
      return Error(absl::StatusCode::kFailedPrecondition, "the job has a trainer (",
                   tenancy.client(), "): stop that, or drop the job with --force");
    }
  }
  Remove(is_it, "it was dropped by " + caller.label, freed);
  if (freed.empty()) return absl::NotFoundError("there is no job " + Quoted(id.substr(0, 200)));
  return std::ssize(freed);
}

Status Registry::Share(const Shard& shard, absl::FunctionRef<Status(RamShare)> admit) {
  const auto admit_among = [&](int sharers) {
    return AdmitAfterGrace(shard.identity(), [&](int64_t bytes) {
      return admit({sharers, bytes});
    });
  };
  if (shard.identity().storage() != wire::STORAGE_AUTO) return admit_among(1);
  auto sharing = std::make_shared<std::mutex>();
  Shards siblings;
  {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.shard->identity().job_id() != shard.identity().job_id()) continue;
      siblings.push_back(entry.shard);
      sharing = entry.sharing;
    }
  }
  const std::lock_guard turn(*sharing);
  const auto waiting = std::ranges::count_if(siblings, [&](const auto& sibling) {
    return sibling->Summarize().admissions <= shard.Summarize().admissions;
  });
  return admit_among(std::max(static_cast<int>(waiting), 1));
}

Status Registry::AdmitAfterGrace(const wire::Open& open,
                                 absl::FunctionRef<Status(int64_t bytes_in_grace)> admit) {
  constexpr Seconds kPause(0.05), kTimeToFree(30);
  struct Awaited {
    std::weak_ptr<Shard> shard;
    std::weak_ptr<const void> room;
    int64_t bytes;
  };
  std::vector<Awaited> awaited;
  for (const auto& shard : All()) {
    if (IsInGrace(*shard))
      awaited.push_back({shard, shard->room(), shard->Summarize().memory_bytes});
  }
  const auto is_settled = [](const Awaited& each) {
    const auto shard = each.shard.lock();
    return shard ? !IsInGrace(*shard) : each.room.expired();
  };
  const double timeout = open.timeout_seconds() > 0 ? open.timeout_seconds() : INFINITY;
  const Seconds patience = std::min(grace() + kTimeToFree, Seconds(timeout / 2));
  for (const Clock::time_point start = Clock::now();;) {
    int64_t bytes = 0;
    for (const Awaited& each : awaited) bytes += each.bytes;
    Status status = Budget::AdmitAmongDaemons([&] { return admit(bytes); });
    if (!absl::IsResourceExhausted(status) || awaited.empty()) return status;
    Log("job ", JobIdText(open.job_id()),
        " waits for the room of jobs that lost their connections");
    for (; std::erase_if(awaited, is_settled) == 0; std::this_thread::sleep_for(kPause)) {
      if (!stopping_ && Clock::now() - start < patience) continue;
      return Error(status.code(), status.message(),
                   ". Jobs that have lost their TCP connections are freed within ", grace().count(),
                   " s: try again then");
    }
  }
}

void Registry::Tick() {
  Shards freed;
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) entry.shard->leases().EndStalled();
  const auto expired = [&](Shard& shard) {
    bool ended = false;
    const Seconds vacancy = shard.tenancy().Vacancy(ended);
    return vacancy >= (IsInGrace(shard) ? grace() : keep_) ||
           (ended && shard.identity().name().empty());
  };
  Remove(expired, "no trainer came back for it", freed);
}

void Registry::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = stopping_ = true;
  }
  // The unit allows longer than the first. The second is for a trainer that is busy elsewhere.
  constexpr Seconds kUpdatePatience(240), kTrainerPatience(2), kLastReply(0.05);
  const Clock::time_point start = Clock::now();
  Clock::time_point busy_at = start;
  for (bool waited = false;; waited = true) {
    bool owed = false;
    for (const auto& shard : All()) {
      const int64_t sequence = shard->Summarize().sequence;
      if (shard->returned() >= sequence || shard->tenancy().client().empty()) continue;
      owed = true;
      if (shard->history()->After(sequence - 1).empty()) busy_at = Clock::now();
    }
    if (owed || waited) std::this_thread::sleep_for(kLastReply);
    if (!owed || Clock::now() - busy_at > kTrainerPatience ||
        Clock::now() - start > kUpdatePatience)
      break;
  }
  drained_ = true;
  drained_.notify_all();
}

bool Registry::TakesCommits() const {
  if (!stopping_) return true;
  drained_.wait(false);
  return false;
}

bool Registry::HasTrainers() const {
  return std::ranges::any_of(All(), [](const auto& s) { return !s->tenancy().client().empty(); });
}

bool Registry::RetireIfIdle(Seconds first_patience, Seconds patience) {
  const std::lock_guard lock(mutex_);
  stopped_ |= entries_.empty() && Clock::now() - idle_since_ > (used_ ? patience : first_patience);
  return stopped_;
}

}  // namespace offloadd
