#include "server/inspection.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/update.h"
#include "proto/limits.h"
#include "proto/text.h"

namespace offloadd {
namespace {

using Shards = Registry::Shards;

std::map<std::string, Shards> ShardsByJob(const Registry& registry,
                                          const Caller* caller = nullptr) {
  Shards all = registry.All();
  std::erase_if(all, [&](const auto& shard) {
    return caller != nullptr && !caller->MayInspect(shard->tenancy().owner());
  });
  std::ranges::sort(all, {}, [](const auto& shard) {
    return std::pair(shard->identity().model_parallel_rank(), shard->identity().rank());
  });
  std::map<std::string, Shards> jobs;
  for (const auto& shard : all) jobs[JobIdText(shard->identity().job_id())].push_back(shard);
  return jobs;
}

void Describe(const std::string& id, const Shards& shards, v1::Job& job) {
  const wire::Open& first = shards[0]->identity();
  job.set_id(id);
  job.set_program(IsUtf8(first.program()) ? first.program() : Printable(first.program()));
  job.set_name(first.name());
  job.set_owner(shards[0]->tenancy().owner());
  job.set_world_size(first.world_size());
  for (const auto& shard : shards) {
    const ShardSummary summary = shard->Summarize();
    v1::Shard& out = *job.add_shards();
    out.set_rank(shard->identity().rank());
    out.set_model_parallel_rank(shard->identity().model_parallel_rank());
    out.set_parameters(summary.parameters);
    out.set_memory_bytes(summary.memory_bytes);
    out.set_steps(summary.steps);
    out.set_skipped_steps(summary.skipped_steps);
    out.set_grad_norm(summary.grad_norm);
    out.set_update_seconds(summary.update_seconds);
    out.set_client(shard->tenancy().client());
    out.set_nvme_bytes(summary.disk_bytes);
  }
}

void Merge(const TensorSummary& part, bool with_norms, v1::TensorInfo& info) {
  info.set_name(part.description.name());
  *info.mutable_shape() = part.description.shape();
  info.set_dtype(NameOf(static_cast<DType>(part.description.dtype())));
  info.set_group(part.description.group());
  info.set_steps(part.steps);
  info.set_elements_here(info.elements_here() + part.elements);
  if (!with_norms) return;
  v1::StateNorms& norms = *info.mutable_norms();
  norms.set_master(std::hypot(norms.master(), std::sqrt(part.sum_squares[0])));
  norms.set_exp_avg(std::hypot(norms.exp_avg(), std::sqrt(part.sum_squares[1])));
  norms.set_exp_avg_sq(std::hypot(norms.exp_avg_sq(), std::sqrt(part.sum_squares[2])));
}

}  // namespace

v1::GetStatusResponse GetStatus(const Registry& registry) {
  const Resources& resources = registry.resources();
  const Headroom available = resources.budget.Available();
  v1::GetStatusResponse status;
  status.set_version(kVersion);
  status.set_pid(getpid());
  status.set_threads(resources.pool.threads());
  status.set_simd(SimdTargetName());
  status.set_memory_used_bytes(resources.budget.granted());
  status.set_memory_available_bytes(available.bytes);
  status.set_memory_bound(available.bound);
  status.set_jobs(std::ssize(ShardsByJob(registry)));
  status.set_nvme_dir(Printable(resources.disk.folder()));
  status.set_supervised(resources.vault.supervised());
  return status;
}

v1::ListJobsResponse ListJobs(const Registry& registry, const Caller& caller) {
  v1::ListJobsResponse response;
  for (const auto& [id, shards] : ShardsByJob(registry, &caller))
    Describe(id, shards, *response.add_jobs());
  return response;
}

Status InspectJob(const Registry& registry, const Caller& caller,
                  const v1::InspectJobRequest& request, v1::InspectJobResponse& response) {
  const Shards shards = ShardsByJob(registry, &caller)[request.id()];
  if (shards.empty() && ShardsByJob(registry).contains(request.id())) {
    return absl::PermissionDeniedError("the job belongs to another user");
  }
  if (shards.empty()) {
    return Error(absl::StatusCode::kNotFound, "there is no job ",
                 Quoted(request.id().substr(0, 200)));
  }
  std::map<std::pair<int, std::string>, v1::TensorInfo*> seen;
  for (const auto& shard : shards) {
    ASSIGN_OR_RETURN(const auto parts, shard->Inspect(request.tensor()));
    const int rank = shard->identity().model_parallel_rank();
    for (const TensorSummary& part : parts) {
      v1::TensorInfo*& info = seen[{rank, part.description.name()}];
      if (info == nullptr) info = response.add_tensors();
      info->set_model_parallel_rank(rank);
      Merge(part, !request.tensor().empty(), *info);
    }
  }
  if (!request.tensor().empty() && seen.empty()) {
    return Error(absl::StatusCode::kNotFound, "the job has no tensor ",
                 Quoted(request.tensor().substr(0, 200)));
  }
  Describe(request.id(), shards, *response.mutable_job());
  return {};
}

}  // namespace offloadd
