#include "client/ctl/daemon_group.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "proto/merge.h"

namespace offloadd {
namespace {

using Stub = DaemonClient::Stub;

constexpr int kMostTries = 20;

// At the same time, so that the answers are likely of one step.
template <typename Ask>
auto AskAll(const std::vector<DaemonClient>& daemons, const Ask& ask) {
  using Answer = decltype(ask(daemons[0]));
  std::vector<std::future<Answer>> calls;
  calls.reserve(daemons.size());
  for (const DaemonClient& daemon : daemons)
    calls.push_back(std::async(std::launch::async, ask, std::cref(daemon)));
  std::vector<Answer> answers;
  answers.reserve(calls.size());
  for (auto& call : calls) answers.push_back(call.get());
  return answers;
}

void MarkAddress(const DaemonClient& daemon, v1::Job& job) {
  for (v1::Shard& shard : *job.mutable_shards())
    shard.set_address(Printable(daemon.address().ToString()));
}

Status NeverAtOneStep() {
  return absl::AbortedError("the daemons were at different steps each time: ask them one by one");
}

}  // namespace

std::vector<v1::Job> JobsNamedBy(const v1::ListJobsResponse& list, const std::string& word,
                                 size_t shortest_start) {
  std::vector<v1::Job> named, started;
  for (const v1::Job& job : list.jobs()) {
    if (job.id() == word) return {job};
    if (!word.empty() && job.name() == word) named.push_back(job);
    if (word.size() >= shortest_start && job.id().starts_with(word)) started.push_back(job);
  }
  return named.empty() ? started : named;
}

StatusOr<DaemonGroup> DaemonGroup::Find(const std::vector<std::string>& addresses) {
  DaemonGroup daemons;
  std::set<std::string> seen;
  for (const std::string& address : addresses) {
    ASSIGN_OR_RETURN(DaemonClient daemon, DaemonClient::Find(address));
    if (seen.insert(daemon.address().ToString()).second)
      daemons.daemons_.push_back(std::move(daemon));
  }
  return daemons;
}

std::vector<StatusOr<v1::GetStatusResponse>> DaemonGroup::Statuses(Seconds timeout) const {
  return AskAll(daemons_,
                [&](const DaemonClient& d) { return d.Ask(&Stub::GetStatus, {}, timeout); });
}

v1::ListJobsResponse DaemonGroup::ListJobs(int recent_steps, Seconds timeout,
                                           Status& failure) const {
  v1::ListJobsRequest request;
  request.set_recent_steps(recent_steps);
  auto lists = AskAll(
      daemons_, [&](const DaemonClient& d) { return d.Ask(&Stub::ListJobs, request, timeout); });
  std::map<std::string, v1::Job> jobs;
  std::set<std::tuple<std::string, int, int>> seen;
  for (size_t d = 0; d < lists.size(); ++d) {
    failure.Update(lists[d].status());
    if (!lists[d].ok()) continue;
    for (v1::Job& job : *lists[d]->mutable_jobs()) {
      const auto is_new = [&](const v1::Shard& shard) {
        return seen.emplace(job.id(), shard.model_parallel_rank(), shard.rank()).second;
      };
      // Else it is one daemon under two addresses.
      if (std::ranges::count_if(job.shards(), is_new) == 0) continue;
      MarkAddress(daemons_[d], job);
      MergeJob(job, jobs[job.id()]);
    }
  }
  v1::ListJobsResponse all;
  for (auto& [id, job] : jobs) *all.add_jobs() = std::move(job);
  return all;
}

StatusOr<v1::Job> DaemonGroup::FindJob(const std::string& word, size_t shortest_start) const {
  Status failure;
  const v1::ListJobsResponse list = ListJobs(0, Seconds(30), failure);
  RETURN_IF_ERROR(failure);
  const std::vector<v1::Job> jobs = JobsNamedBy(list, word, shortest_start);
  if (jobs.size() == 1) return jobs[0];
  if (jobs.empty()) {
    return Error(absl::StatusCode::kNotFound, "no job matches ", Quoted(word),
                 ": see offloadctl jobs");
  }
  return Invalid(
      "name one of these jobs: ",
      absl::StrJoin(jobs, " ", [](std::string* out, const auto& job) { *out += job.id(); }));
}

const DaemonClient& DaemonGroup::DaemonOf(const v1::Shard& shard) const {
  return *std::ranges::find(daemons_, shard.address(),
                            [](auto& d) { return Printable(d.address().ToString()); });
}

std::vector<DaemonClient> DaemonGroup::Holding(const v1::Job& job, std::optional<int> stage) const {
  std::vector<DaemonClient> holding = daemons_;
  std::erase_if(holding, [&](const DaemonClient& daemon) {
    return std::ranges::none_of(job.shards(), [&](const v1::Shard& shard) {
      return DaemonOf(shard).address().ToString() == daemon.address().ToString() &&
             stage.value_or(shard.model_parallel_rank()) == shard.model_parallel_rank();
    });
  });
  return holding;
}

StatusOr<v1::InspectJobResponse> DaemonGroup::Inspect(const v1::Job& job,
                                                      v1::InspectJobRequest request) const {
  request.set_id(job.id());
  const std::vector<DaemonClient> holding = Holding(job);
  for (int tries = 0; tries < kMostTries; ++tries) {
    auto parts = AskAll(holding, [&](const DaemonClient& d) {
      return d.Ask(&Stub::InspectJob, request, kReadTimeout);
    });
    v1::InspectJobResponse whole;
    std::set<int64_t> sequences;
    std::set<std::string> matched;
    for (size_t d = 0; d < parts.size(); ++d) {
      if (absl::IsNotFound(parts[d].status())) continue;  // It may hold another pipeline stage.
      RETURN_IF_ERROR(parts[d].status());
      MarkAddress(holding[d], *parts[d]->mutable_job());
      MergeInspection(*parts[d], whole);
      sequences.insert(parts[d]->sequence());
      for (const std::string& pattern : request.patterns()) {
        if (std::ranges::count(parts[d]->unmatched_patterns(), pattern) == 0)
          matched.insert(pattern);
      }
    }
    if (sequences.empty()) return parts[0].status();
    for (const std::string& pattern : request.patterns()) {
      if (!matched.contains(pattern))
        return absl::NotFoundError("the job has no tensor " + Quoted(pattern));
    }
    if (sequences.size() == 1) return whole;
  }
  return NeverAtOneStep();
}

StatusOr<std::vector<v1::ReadStateResponse>> DaemonGroup::ReadState(
    const v1::Job& job, v1::ReadStateRequest request) const {
  using Pieces = std::vector<v1::ReadStateResponse>;
  request.set_id(job.id());
  const std::vector<DaemonClient> holding = Holding(job, request.model_parallel_rank());
  if (holding.empty()) return Invalid("these daemons hold no shard of that stage");
  for (int tries = 0; tries < kMostTries; ++tries) {
    Pieces all;
    for (auto& part : AskAll(holding, [&](const DaemonClient& daemon) -> StatusOr<Pieces> {
           Pieces pieces;
           RETURN_IF_ERROR(daemon.ReadState(request, pieces));
           return pieces;
         })) {
      RETURN_IF_ERROR(part.status());
      std::ranges::move(*part, std::back_inserter(all));
    }
    std::ranges::sort(all, {}, &v1::ReadStateResponse::offset);
    if (std::ranges::all_of(all,
                            [&](auto& piece) { return piece.sequence() == all[0].sequence(); }))
      return all;
  }
  return NeverAtOneStep();
}

StatusOr<v1::DropJobResponse> DaemonGroup::Drop(const v1::Job& job, bool force) const {
  // Each daemon checks too, but by then another might have dropped its part.
  for (const v1::Shard& shard : job.shards()) {
    if (force || shard.client().empty()) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "the job has a trainer (", shard.client(),
                 "): stop that, or drop the job with --force");
  }
  v1::DropJobRequest request;
  request.set_id(job.id());
  request.set_force(force);
  v1::DropJobResponse total;
  for (const DaemonClient& daemon : Holding(job)) {
    ASSIGN_OR_RETURN(const auto dropped, daemon.Ask(&Stub::DropJob, request));
    total.set_shards(total.shards() + dropped.shards());
  }
  return total;
}

}  // namespace offloadd
