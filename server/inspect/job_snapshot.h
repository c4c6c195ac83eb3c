// All of a job's shards in this daemon, held at one step for inspection.
#ifndef SERVER_INSPECT_JOB_SNAPSHOT_H_
#define SERVER_INSPECT_JOB_SNAPSHOT_H_

#include "server/shard/registry.h"

namespace offloadd {

// While it lives, the job's next update trails its readers.
struct JobSnapshot {
  Registry::Shards shards;
  InspectionLock::Hold lock;
  std::vector<Snapshot> parts;
  std::vector<std::shared_ptr<const Layout>> layouts;
  Status whole;  // Why the parts are not of one step, if they are not.
};

// `shards` is not empty.
StatusOr<JobSnapshot> SnapJob(Registry::Shards shards);

// At once, since each shard's next update waits for its own read.
Status OnAllShards(const JobSnapshot& job, absl::FunctionRef<Status(size_t shard)> read);

Status NoSuchTensor(const std::string& name);

}  // namespace offloadd

#endif  // SERVER_INSPECT_JOB_SNAPSHOT_H_
