// The public service's answers about the daemon and its jobs. None of them waits for a job.
#ifndef SERVER_INSPECT_INSPECTION_H_
#define SERVER_INSPECT_INSPECTION_H_

#include <map>

#include "proto/offloadd.pb.h"
#include "server/shard/registry.h"

namespace offloadd {

v1::GetStatusResponse GetStatus(const Registry& registry);
v1::ListJobsResponse ListJobs(const Registry& registry, const Caller& caller, int recent_steps);

// By the job's id, each in the order of its ranks.
std::map<std::string, Registry::Shards> ShardsByJob(const Registry& registry, const Caller& caller);
StatusOr<Registry::Shards> ShardsOf(const Registry& registry, const Caller& caller,
                                    const std::string& id);

// A job with this one shard.
v1::Job JobOf(Shard& shard, const ShardSummary& summary, int recent_steps);

// Follows the steps that end from now on. One thread at a time.
class StepWatch {
 public:
  // An empty `id` stands for all jobs.
  StepWatch(const Registry& registry, Caller caller, std::string id);

  // Those that have ended since the last call.
  std::vector<v1::StepEvent> Poll();
  bool job_has_gone() const { return !id_.empty() && seen_.empty(); }

 private:
  const Registry& registry_;
  const Caller caller_;
  const std::string id_;
  std::map<std::shared_ptr<StepHistory>, int64_t> seen_;  // A history outlives its shard here.
};

}  // namespace offloadd

#endif  // SERVER_INSPECT_INSPECTION_H_
