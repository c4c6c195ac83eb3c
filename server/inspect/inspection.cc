#include "server/inspect/inspection.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "kernels/update.h"
#include "proto/limits.h"
#include "proto/merge.h"

namespace offloadd {

std::map<std::string, Registry::Shards> ShardsByJob(const Registry& registry,
                                                    const Caller& caller) {
  Registry::Shards all = registry.All();
  std::erase_if(all,
                [&](const auto& shard) { return !caller.MayInspect(shard->attachment().owner()); });
  std::ranges::sort(all, {}, [](const auto& shard) {
    return std::pair(shard->identity().model_parallel_rank(), shard->identity().rank());
  });
  std::map<std::string, Registry::Shards> jobs;
  for (const auto& shard : all) jobs[JobIdText(shard->identity().job_id())].push_back(shard);
  return jobs;
}

StatusOr<Registry::Shards> ShardsOf(const Registry& registry, const Caller& caller,
                                    const std::string& id) {
  Registry::Shards shards = ShardsByJob(registry, caller)[id];
  if (!shards.empty()) return shards;
  if (ShardsByJob(registry, Caller::Viewer()).contains(id)) {
    return absl::PermissionDeniedError("the job belongs to another user");
  }
  return Error(absl::StatusCode::kNotFound, "there is no job ", Quoted(id.substr(0, 200)),
               ": ListJobs gives the ids");
}

v1::Job JobOf(Shard& shard, const ShardSummary& summary, int recent_steps) {
  const wire::Open& open = shard.identity();
  v1::Job job;
  job.set_id(JobIdText(open.job_id()));
  job.set_program(IsUtf8(open.program()) ? open.program() : Printable(open.program()));
  job.set_name(open.name());
  job.set_owner(shard.attachment().owner());
  job.set_world_size(open.world_size());
  job.set_optimizer(RuleOf(open).name);
  job.set_state_format(NameOf(RuleOf(open).format));
  job.set_averaged(open.averaged());
  job.set_storage(std::array{"ram", "nvme", "auto"}[open.storage()]);
  job.set_loss_scale(summary.settings->loss_scale());
  job.set_max_grad_norm(summary.settings->max_grad_norm());
  v1::Shard& out = *job.add_shards();
  out.set_rank(open.rank());
  out.set_model_parallel_rank(open.model_parallel_rank());
  out.set_parameters(summary.parameters);
  out.set_memory_bytes(summary.memory_bytes);
  out.set_steps(summary.steps);
  out.set_skipped_steps(summary.skipped_steps);
  if (summary.grad_norm) out.set_grad_norm(*summary.grad_norm);
  out.set_update_seconds(summary.update_seconds);
  out.set_client(shard.attachment().client());
  out.set_nvme_bytes(summary.disk_bytes);
  if (const std::optional<int> node = shard.node()) out.set_numa_node(*node);
  for (v1::StepEvent& event : shard.history()->After(0, recent_steps))
    *out.add_recent() = std::move(event);
  v1::StepEvent skipped = shard.history()->last_skipped();
  if (skipped.sequence() > 0 && skipped.sequence() <= summary.sequence) {
    *out.mutable_last_skipped() = std::move(skipped);
  }
  return job;
}

v1::GetStatusResponse GetStatus(const Registry& registry) {
  const Resources& resources = registry.resources();
  const Headroom available = resources.budget.Available();
  v1::GetStatusResponse status;
  status.set_version(kVersion);
  status.set_pid(getpid());
  status.set_threads(resources.pool.threads());
  status.set_simd(SimdTargetName());
  status.set_memory_used_bytes(resources.budget.granted());
  int64_t optional = 0;
  for (const auto& shard : registry.All()) optional += shard->Summarize().optional_bytes;
  status.set_memory_available_bytes(available.bytes + optional);
  status.set_memory_bound(available.bound);
  status.set_jobs(std::ssize(ShardsByJob(registry, Caller::Viewer())));
  status.set_nvme_dir(Printable(resources.disk.folder()));
  status.set_nvme_available_bytes(FreeBytesIn(resources.disk.folder()));
  status.set_supervised(resources.descriptor_store.supervised());
  return status;
}

v1::ListJobsResponse ListJobs(const Registry& registry, const Caller& caller, int recent_steps) {
  v1::ListJobsResponse response;
  for (const auto& [id, shards] : ShardsByJob(registry, caller)) {
    v1::Job& job = *response.add_jobs();
    for (const auto& shard : shards) MergeJob(JobOf(*shard, shard->Summarize(), recent_steps), job);
  }
  return response;
}

StepWatch::StepWatch(const Registry& registry, Caller caller, std::string id)
    : registry_(registry), caller_(std::move(caller)), id_(std::move(id)) {
  Poll();
}

std::vector<v1::StepEvent> StepWatch::Poll() {
  std::set<std::shared_ptr<StepHistory>> live;
  for (const auto& [id, shards] : ShardsByJob(registry_, caller_)) {
    if (!id_.empty() && id != id_) continue;
    for (const auto& shard : shards) seen_.try_emplace(*live.insert(shard->history()).first, 0);
  }
  std::vector<v1::StepEvent> events;
  for (auto& [history, sequence] : seen_) {
    for (v1::StepEvent& event : history->After(sequence)) {
      sequence = event.sequence();
      events.push_back(std::move(event));
    }
  }
  std::erase_if(seen_, [&](const auto& entry) { return !live.contains(entry.first); });
  std::ranges::stable_sort(events, {}, &v1::StepEvent::unix_time);
  return events;
}

}  // namespace offloadd
