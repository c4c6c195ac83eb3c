#include "server/shard/shutdown.h"

#include <thread>

namespace offloadd {

void Shutdown::Run(absl::FunctionRef<std::vector<std::shared_ptr<Shard>>()> shards) {
  if (begun_.exchange(true)) return over_.WaitForNotification();
  // The systemd unit allows longer than the first. The second is for a trainer that is busy
  // elsewhere.
  constexpr Seconds kUpdateTimeout(240), kTrainerTimeout(2), kLastReply(0.05);
  const Clock::time_point start = Clock::now();
  Clock::time_point updating_at = start;
  for (bool waited = false;; waited = true) {
    bool pending = false;
    for (const auto& shard : shards()) {
      const ShardSummary summary = shard->Summarize();
      if (summary.returned_sequence >= summary.sequence || shard->attachment().client().empty()) {
        continue;
      }
      pending = true;
      if (shard->history()->After(summary.sequence - 1).empty()) updating_at = Clock::now();
    }
    if (pending || waited) std::this_thread::sleep_for(kLastReply);
    const Clock::time_point now = Clock::now();
    if (!pending || now - updating_at > kTrainerTimeout || now - start > kUpdateTimeout) break;
  }
  over_.Notify();
}

bool Shutdown::AllowsCommit() const {
  if (!begun_) return true;
  over_.WaitForNotification();
  return false;
}

}  // namespace offloadd
