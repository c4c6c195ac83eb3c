#include "server/shard/registry.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace offloadd {
namespace {

bool SameRanks(const wire::Open& a, const wire::Open& b) {
  return a.rank() == b.rank() && a.model_parallel_rank() == b.model_parallel_rank();
}

// Each user has names of their own.
bool HasNameOf(Shard& shard, const wire::Open& open, const Caller& caller) {
  return !open.name().empty() && shard.identity().name() == open.name() &&
         shard.attachment().owner() == caller.user;
}

Status NotYours(uint64_t id) {
  return absl::PermissionDeniedError("job " + JobIdText(id) + " belongs to another user");
}

}  // namespace

Status FencedOut() {
  return absl::FailedPreconditionError(
      "another trainer has attached to this job, so this one is fenced out");
}

Registry::Registry(Resources& resources, Seconds keep)
    : resources_(resources),
      keep_(keep),
      admission_([this] { return All(); }, grace_period(), shutdown_) {}

void Registry::Recover() {
  const absl::MutexLock lock(&mutex_);
  bool any_left = false;
  for (const int64_t id : resources_.descriptor_store.Roots()) {
    StatusOr<std::shared_ptr<Shard>> shard;
    resources_.descriptor_store.Attempt([&] {
      shard = Shard::Recover(id, resources_);
      return shard.ok() || absl::IsDataLoss(shard.status());
    });
    if (shard.ok()) {
      Log(LabelOf((*shard)->identity()), " was taken over at step ", (*shard)->Summarize().steps,
          (*shard)->interrupted() ? ", whose update is being finished" : "");
      Insert(*std::move(shard));
      continue;
    }
    const bool lost = absl::IsDataLoss(shard.status());
    Log("error: a shard is ",
        lost ? "lost: " : "left for the next daemon: ", shard.status().message());
    any_left |= !lost;
  }
  if (!any_left) resources_.descriptor_store.DropUnclaimed();
}

Registry::Shards Registry::All() const {
  const absl::MutexLock lock(&mutex_);
  return shards_;
}

void Registry::Insert(std::shared_ptr<Shard> shard) {
  shards_.push_back(std::move(shard));
  used_ = true;
}

void Registry::Remove(absl::FunctionRef<bool(Shard&)> goes, const std::string& why, Shards& freed) {
  for (auto each = shards_.begin(); each != shards_.end();) {
    Shard& shard = **each;
    if (!goes(shard)) {
      ++each;
      continue;
    }
    Log(LabelOf(shard.identity()), " is freed: ", why);
    shard.leases().EndAll("the job was freed");
    freed.push_back(*each);
    each = shards_.erase(each);
    idle_since_ = Clock::now();
  }
}

std::shared_ptr<Shard> Registry::Find(const wire::Open& open) const {
  for (const auto& each : shards_) {
    const wire::Open& identity = each->identity();
    if (identity.job_id() == open.job_id() && SameRanks(identity, open)) return each;
  }
  return nullptr;
}

Status Registry::RemoveReplaced(const wire::Open& open, const Caller& caller, Shards& freed) {
  if (stopped_) return absl::UnavailableError("the daemon is leaving");
  const auto has_its_name = [&](Shard& shard) {
    return HasNameOf(shard, open, caller) && shard.identity().job_id() != open.job_id();
  };
  for (const auto& each : shards_) {
    Shard& shard = *each;
    // One job's ranks may come some over the socket and some over TCP.
    const int64_t owner = shard.attachment().owner();
    const bool mixed = (owner == Caller::kRemote || caller.user == Caller::kRemote) &&
                       !SameRanks(shard.identity(), open);
    if (shard.identity().job_id() == open.job_id() && owner != caller.user && !mixed) {
      return NotYours(open.job_id());
    }
    if (has_its_name(shard) && open.mode() != wire::MODE_REPLACE) {
      return Invalid("a job named ", Quoted(open.name()), " is at step ", shard.Summarize().steps,
                     " on this daemon. Go on with it (resume=True), free it (offloadctl drop ",
                     JobIdText(shard.identity().job_id()), "), or choose another name");
    }
  }
  if (const auto existing = Find(open); existing && open.version() > 1) {
    if (existing->Summarize().parameters > 0) return Invalid("the job already has this shard");
    Remove([&](Shard& shard) { return &shard == existing.get(); }, "it was opened again", freed);
  }
  Remove(has_its_name, "a new job has taken its name", freed);
  if (shards_.size() < kMaxShards) return {};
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
      const absl::MutexLock lock(&mutex_);
      RETURN_IF_ERROR(RemoveReplaced(open, caller, freed));
      if (shard) {
        shard->attachment().BeginEpoch(session, caller);
        Insert(shard);
        return shard;
      }
    }
    RETURN_IF_ERROR(admission_.Admit(open, [&](int64_t /*bytes_in_grace*/) -> Status {
      ASSIGN_OR_RETURN(shard, Shard::Create(open, caller.user, resources_));
      return {};
    }));
  }
}

StatusOr<std::shared_ptr<Shard>> Registry::Reconnect(const wire::Open& open, const Caller& caller,
                                                     int64_t session) {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<Shard> shard = Find(open);
  if (!shard) return absl::DataLossError("the daemon no longer has the job");
  if (shard->attachment().owner() != caller.user) return NotYours(open.job_id());
  if (shard->attachment().epoch() != open.epoch()) return FencedOut();
  shard->attachment().Reconnect(session, caller);
  return shard;
}

std::shared_ptr<Shard> Registry::Attach(const wire::Open& open, const Caller& caller,
                                        int64_t session, wire::Reply& reply) {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<Shard> found;
  for (const auto& each : shards_) {
    if (!HasNameOf(*each, open, caller)) continue;
    if (each->Summarize().has_state) reply.set_namesakes(reply.namesakes() + 1);
    if (SameRanks(each->identity(), open)) found = each;
  }
  if (found) {
    found->attachment().BeginEpoch(session, caller);
    found->leases().EndAll("another trainer has attached");
    Log(LabelOf(found->identity()), " has a new trainer, ", caller.label);
  }
  return found;
}

StatusOr<std::shared_ptr<Shard>> Registry::FindToRead(const wire::Open& open,
                                                      const Caller& caller) const {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<Shard> shard = Find(open);
  for (const auto& each : shards_) {
    if (open.job_id() == 0 && HasNameOf(*each, open, caller) && SameRanks(each->identity(), open))
      shard = each;
  }
  if (!shard) return absl::DataLossError("the daemon no longer has the job");
  if (!caller.MayManage(shard->attachment().owner())) return NotYours(open.job_id());
  if (open.epoch() != 0 && open.epoch() != shard->attachment().epoch()) return FencedOut();
  return shard;
}

void Registry::Leave(Shard& shard, int64_t session, LeaveReason how) {
  Shards freed;
  const absl::MutexLock lock(&mutex_);
  if (!shard.attachment().IsHeldBy(session) || (stopped_ && how == LeaveReason::kGone)) return;
  if (how == LeaveReason::kGone && shard.identity().name().empty() &&
      shard.attachment().owner() == Caller::kRemote) {
    shard.attachment().LoseConnection();
    return Log(LabelOf(shard.identity()), " has lost its connection, and is kept for ",
               grace_period().count(), " s");
  }
  if (how == LeaveReason::kClosed || shard.identity().name().empty()) {
    return Remove([&](Shard& other) { return &other == &shard; },
                  how == LeaveReason::kGone ? "its trainer has gone" : "it was closed", freed);
  }
  shard.attachment().Leave(how == LeaveReason::kDetached);
  Log(LabelOf(shard.identity()), " has no trainer, and is kept for ", keep_.count(), " s");
}

StatusOr<int64_t> Registry::Drop(const std::string& id, const Caller& caller, bool force) {
  Shards freed;
  const absl::MutexLock lock(&mutex_);
  const auto is_it = [&](Shard& shard) { return JobIdText(shard.identity().job_id()) == id; };
  for (const auto& each : shards_) {
    if (!is_it(*each)) continue;
    const Attachment& attachment = each->attachment();
    if (!caller.MayManage(attachment.owner())) return NotYours(each->identity().job_id());
    if (!force && !attachment.client().empty()) {
      return Error(absl::StatusCode::kFailedPrecondition, "the job has a trainer (",
                   attachment.client(), "): stop that, or drop the job with --force");
    }
  }
  Remove(is_it, "it was dropped by " + caller.label, freed);
  if (freed.empty()) return absl::NotFoundError("there is no job " + Quoted(id.substr(0, 200)));
  return std::ssize(freed);
}

void Registry::Tick() {
  Shards freed;
  const absl::MutexLock lock(&mutex_);
  for (const auto& each : shards_) each->leases().EndStalled();
  const auto expired = [&](Shard& shard) {
    bool ended = false;
    const Seconds alone = shard.attachment().TimeWithoutTrainer(ended);
    return alone >= (IsInGracePeriod(shard) ? grace_period() : keep_) ||
           (ended && shard.identity().name().empty());
  };
  Remove(expired, "no trainer came back for it", freed);
}

void Registry::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopped_ = true;
  }
  shutdown_.Run([this] { return All(); });
}

bool Registry::HasTrainers() const {
  return std::ranges::any_of(All(),
                             [](const auto& s) { return !s->attachment().client().empty(); });
}

bool Registry::RetireIfIdle(Seconds first_timeout, Seconds timeout) {
  const absl::MutexLock lock(&mutex_);
  stopped_ |= shards_.empty() && Clock::now() - idle_since_ > (used_ ? timeout : first_timeout);
  return stopped_;
}

}  // namespace offloadd
