#ifndef CLIENT_CTL_DAEMON_GROUP_H_
#define CLIENT_CTL_DAEMON_GROUP_H_

#include <optional>

#include "client/ctl/daemon.h"

namespace offloadd {

// The daemons that a command names, as if they were one.
// Thread-safe. It keeps nothing between calls, so a failure leaves it usable.
class DaemonGroup {
 public:
  static StatusOr<DaemonGroup> Find(const std::vector<std::string>& addresses);

  const std::vector<DaemonClient>& all() const { return daemons_; }
  const DaemonClient& DaemonOf(const v1::Shard& shard) const;  // One that this has listed.

  // These two go on past a daemon that does not answer.
  std::vector<StatusOr<v1::GetStatusResponse>> Statuses(Seconds timeout) const;
  v1::ListJobsResponse ListJobs(int recent_steps, Seconds timeout, Status& failure) const;

  // Fails unless JobsNamedBy gives exactly one.
  StatusOr<v1::Job> FindJob(const std::string& word, size_t shortest_start = 0) const;

  // These go to the daemons that hold a shard of `job`, and repeat until all are at one step.
  StatusOr<v1::InspectJobResponse> Inspect(const v1::Job& job, v1::InspectJobRequest request) const;
  StatusOr<std::vector<v1::ReadStateResponse>> ReadState(const v1::Job& job,
                                                         v1::ReadStateRequest request) const;

  StatusOr<v1::DropJobResponse> Drop(const v1::Job& job, bool force) const;

 private:
  std::vector<DaemonClient> Holding(const v1::Job& job, std::optional<int> stage = {}) const;

  std::vector<DaemonClient> daemons_;
};

// The name "1" of a job that has gone is the start of one id in 16. Commands that free or write
// ask for more.
inline constexpr size_t kSafeIdStart = 4;

// Those that have `word` for their id or name, or else at the start of their id.
std::vector<v1::Job> JobsNamedBy(const v1::ListJobsResponse& list, const std::string& word,
                                 size_t shortest_start = 0);

}  // namespace offloadd

#endif  // CLIENT_CTL_DAEMON_GROUP_H_
