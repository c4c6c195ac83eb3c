#include "server/inspect/job_snapshot.h"

#include <future>
#include <thread>

namespace offloadd {

// Ranks commit a moment apart. All leases are given up between tries, so that training goes on.
StatusOr<JobSnapshot> SnapJob(Registry::Shards shards) {
  constexpr Seconds kLockTimeout(20), kRanksTimeout(2);
  JobSnapshot job = {std::move(shards)};
  job.lock = job.shards[0]->inspection_lock().Take(kLockTimeout);
  if (!job.lock) return absl::ResourceExhaustedError("others are inspecting the job: try again");
  for (Seconds waited(0), pause(0.002);; waited += pause) {
    job.whole = Status();
    for (const auto& shard : job.shards) {
      ASSIGN_OR_RETURN(Snapshot part, shard->TakeSnapshot());
      if (!part.damage.empty()) job.whole = absl::AbortedError(part.damage + ": try again");
      job.parts.push_back(std::move(part));
      if (job.parts.back().summary.sequence != job.parts[0].summary.sequence) {
        job.whole = absl::AbortedError("the job's ranks are at different steps: resume it");
      }
    }
    if (job.whole.ok() || waited > kRanksTimeout) break;
    job.parts.clear();
    std::this_thread::sleep_for(pause);
  }
  for (const Snapshot& part : job.parts) {
    ASSIGN_OR_RETURN(job.layouts.emplace_back(), part.reader->layout());
  }
  return job;
}

Status OnAllShards(const JobSnapshot& job, absl::FunctionRef<Status(size_t shard)> read) {
  std::vector<std::future<Status>> others;
  for (size_t s = 1; s < job.parts.size(); ++s) others.push_back(std::async(read, s));
  Status status = read(0);
  for (auto& other : others) status.Update(other.get());
  return status;
}

Status NoSuchTensor(const std::string& name) {
  return Error(absl::StatusCode::kNotFound, "the job has no tensor ", Quoted(name.substr(0, 200)),
               ": inspect it with none named, to list them");
}

}  // namespace offloadd
