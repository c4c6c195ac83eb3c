#include "server/shard/admission.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "base/log.h"

namespace offloadd {

bool IsInGracePeriod(Shard& shard) {
  return shard.identity().name().empty() && shard.attachment().connection_lost();
}

int64_t Admission::optional_bytes() const {
  int64_t bytes = 0;
  for (const auto& shard : shards_()) bytes += shard->Summarize().optional_bytes;
  return bytes;
}

Status Admission::AdmitOverOptional(const Shard* own, absl::FunctionRef<Status()> admit) {
  // Slots that are lent come back at the end of their step.
  constexpr Seconds kPause(0.05), kTimeForAStep(60);
  Status status = admit();
  int64_t optional = absl::IsResourceExhausted(status) ? optional_bytes() : 0;
  for (const Clock::time_point start = Clock::now();
       optional > 0 && absl::IsResourceExhausted(status);) {
    bool waits = false;
    for (const auto& shard : shards_()) {
      waits |= shard->GiveBackMemory() == SpareKeeper::GivenBack::kLater && shard.get() != own;
    }
    const int64_t left = optional_bytes();
    if (std::exchange(optional, left) > left) status = admit();
    if (!waits || shutdown_.begun() || Clock::now() - start > kTimeForAStep) break;
    std::this_thread::sleep_for(kPause);
  }
  return status;
}

Status Admission::Admit(const wire::Open& open,
                        absl::FunctionRef<Status(int64_t bytes_in_grace)> admit, const Shard* own) {
  constexpr Seconds kPause(0.05), kTimeToFree(30);
  struct Awaited {
    std::weak_ptr<Shard> shard;
    std::weak_ptr<const void> memory;
    int64_t bytes;
  };
  std::vector<Awaited> awaited;
  for (const auto& shard : shards_()) {
    if (!IsInGracePeriod(*shard)) continue;
    awaited.push_back({shard, shard->memory_token(), shard->Summarize().memory_bytes});
  }
  const auto is_back_or_freed = [](const Awaited& each) {
    const auto shard = each.shard.lock();
    return shard ? !IsInGracePeriod(*shard) : each.memory.expired();
  };
  const double trainer_timeout = open.timeout_seconds() > 0 ? open.timeout_seconds() : INFINITY;
  const Seconds timeout = std::min(grace_period_ + kTimeToFree, Seconds(trainer_timeout / 2));
  for (const Clock::time_point start = Clock::now();;) {
    int64_t bytes = 0;
    for (const Awaited& each : awaited) bytes += each.bytes;
    Status status = AdmitOverOptional(
        own, [&] { return Budget::AdmitAmongDaemons([&] { return admit(bytes); }); });
    if (!absl::IsResourceExhausted(status) || awaited.empty()) return status;
    Log("job ", JobIdText(open.job_id()),
        " waits for the room of jobs that lost their connections");
    for (; std::erase_if(awaited, is_back_or_freed) == 0; std::this_thread::sleep_for(kPause)) {
      if (!shutdown_.begun() && Clock::now() - start < timeout) continue;
      return Error(status.code(), status.message(),
                   ". Jobs that have lost their TCP connections are freed within ",
                   grace_period_.count(), " s: try again then");
    }
  }
}

Status Admission::AdmitShare(const Shard& shard, absl::FunctionRef<Status(RamShare)> admit) {
  const auto admit_among = [&](int sharers) {
    return Admit(
        shard.identity(),
        [&](int64_t bytes) {
          return admit({sharers, bytes + optional_bytes()});
        },
        &shard);
  };
  if (shard.identity().storage() != wire::STORAGE_AUTO) return admit_among(1);
  const uint64_t job = shard.identity().job_id();
  {
    // This waits for other calls of Admit, each of which has a bound.
    const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !jobs_taking_ram_.contains(job);
    };
    const absl::MutexLock lock(&mutex_, absl::Condition(&is_free));
    jobs_taking_ram_.insert(job);
  }
  const absl::Cleanup let_next_in = [&] {
    const absl::MutexLock lock(&mutex_);
    jobs_taking_ram_.erase(job);
  };
  const int64_t admissions = shard.Summarize().admissions;
  const auto to_come = std::ranges::count_if(shards_(), [&](const auto& other) {
    return other->identity().job_id() == job && other->Summarize().admissions <= admissions;
  });
  return admit_among(std::max(static_cast<int>(to_come), 1));
}

}  // namespace offloadd
