#include "client/capi/c_structs.h"

#include <algorithm>
#include <cfloat>

#include "proto/limits.h"

namespace offloadd {
namespace {

// Structs grow only at their end. This is the size that one had in the first release.
template <typename T>
constexpr size_t kFirstSize = sizeof(T);
template <>
constexpr size_t kFirstSize<offload_options> = offsetof(offload_options, name);
template <>
constexpr size_t kFirstSize<offload_tensor> = offsetof(offload_tensor, alias);
template <>
constexpr size_t kFirstSize<offload_step_options> = offsetof(offload_step_options, notes);
template <>
constexpr size_t kFirstSize<offload_group> = offsetof(offload_group, no_bias_correction);
template <>
constexpr size_t kFirstSize<offload_step_result> = offsetof(offload_step_result, early);

// The caller indexes groups by its own header's sizeof, which only its step options tell. So those
// must grow whenever offload_group does.
size_t GroupSizeBeside(const offload_step_options& options) {
  const bool older = options.struct_size <= offsetof(offload_step_options, optimizer);
  return older ? kFirstSize<offload_group> : sizeof(offload_group);
}

template <typename T>
StatusOr<T> Unpack(const T* array, int64_t index, const char* type) {
  if (array == nullptr) return Invalid("the pointer to ", type, " is null");
  const size_t size = array->struct_size;
  if (size < kFirstSize<T> || size > 4096) return Invalid("set struct_size to sizeof(", type, ")");
  const char* bytes = reinterpret_cast<const char*>(array) + index * size;
  const size_t known = std::min(size, sizeof(T));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    return Invalid(type, " sets a field that liboffload ", kVersion, " does not know");
  }
  T value = {};
  memcpy(&value, bytes, known);
  return value;
}

std::string Text(const char* text) { return text == nullptr ? "" : text; }

StatusOr<std::unique_ptr<Collective>> MakeCollective(const offload_collective* given, bool reduces,
                                                     bool cuda, WaitLimit wait_limit) {
  if (given == nullptr) return NewOneRank();
  ASSIGN_OR_RETURN(const auto group, Unpack(given, 0, "offload_collective"));
  if (group.nccl_comm != nullptr) {
    if (!cuda) return Invalid("an NCCL communicator needs device = OFFLOAD_CUDA");
    return NewNccl(group.nccl_comm, wait_limit);
  }
  if (reduces && group.size > 1 && group.reduce_scatter == nullptr) {
    return Invalid("the data-parallel group needs a reduce_scatter callback");
  }
  return NewCallbacks(group);
}

}  // namespace

StatusOr<std::unique_ptr<Job>> MakeJob(const offload_options* options) {
  ASSIGN_OR_RETURN(const auto given, Unpack(options, 0, "offload_options"));
  const bool cuda = given.device == OFFLOAD_CUDA;
  if (!cuda && given.device != OFFLOAD_HOST) return Invalid("unknown device ", given.device);
  if (given.bucket_elements < 0 || given.bucket_elements > kMaxElements) {
    return Invalid("a bucket cannot have ", given.bucket_elements, " elements");
  }
  if (!(given.timeout_seconds >= 0 && given.timeout_seconds <= 1e6)) {
    return Invalid("timeout_seconds must be between 0 and 1e6");
  }
  if (!wire::Storage_IsValid(given.storage)) return Invalid("unknown storage ", given.storage);
  if (!IsAlgorithm(given.optimizer)) return Invalid("unknown optimizer ", given.optimizer);
  if (!IsStateFormat(given.state_format))
    return Invalid("unknown state_format ", given.state_format);
  if (given.early_update < OFFLOAD_EARLY_AUTO || given.early_update > OFFLOAD_EARLY_OFF) {
    return Invalid("unknown early_update ", given.early_update);
  }
  if (!(given.average_decay >= 0 && given.average_decay < 1)) {
    return Invalid("average_decay is ", given.average_decay, "; it must be at least 0 and below 1");
  }
  if (given.average == 0 && given.average_decay != 0)
    return Invalid("average_decay needs `average` to be set");
  const bool presharded = given.presharded != 0;
  const WaitLimit wait_limit = {Seconds(given.timeout_seconds > 0 ? given.timeout_seconds : 1800),
                                given.cancel};
  const auto* data_group = given.data_parallel;
  const auto* model_group = given.model_parallel;
  ASSIGN_OR_RETURN(auto data, MakeCollective(data_group, !presharded, cuda, wait_limit));
  ASSIGN_OR_RETURN(auto model, MakeCollective(model_group, false, cuda, wait_limit));
  if (data_group != nullptr && model_group != nullptr && data_group->nccl_comm != nullptr &&
      data_group->nccl_comm == model_group->nccl_comm) {
    return Invalid("the data-parallel and model-parallel groups are the same");
  }
  ASSIGN_OR_RETURN(auto device,
                   cuda ? NewCudaDevice(given.device_index, given.pageable == 0) : NewHostDevice());
  JobOptions job = {.address = Text(given.address),
                    .stream = given.stream,
                    .accumulate = given.accumulate != 0,
                    .watch_weights = given.watch_weights != 0,
                    .presharded = presharded,
                    .storage = static_cast<wire::Storage>(given.storage),
                    .name = Text(given.name),
                    .resume_folder = Text(given.resume_folder),
                    .nvme_dir = Text(given.nvme_dir),
                    .algorithm = static_cast<wire::Algorithm>(given.optimizer),
                    .early_update = static_cast<JobOptions::EarlyUpdate>(given.early_update),
                    .state_format = static_cast<StateFormat>(given.state_format)};
  if (given.average != 0) job.average_decay = given.average_decay;
  job.attach = !job.name.empty() && (given.resume != 0 || !job.resume_folder.empty());
  if (given.resume != 0 && !job.attach && job.resume_folder.empty()) {
    return Invalid("resuming needs the job's name, or a folder of checkpoints");
  }
  if (given.bucket_elements > 0) job.bucket_elements = given.bucket_elements;
  auto context = std::make_unique<JobContext>(std::move(device), std::move(data), std::move(model),
                                              wait_limit);
  return std::make_unique<Job>(std::move(context), std::move(job));
}

GivenTensors ParseTensors(const offload_tensor* tensors, int64_t count,
                          const Distribution& distribution) {
  if (count < 0 || count > kMaxTensors)
    return Invalid("a job may have 0 to ", kMaxTensors, " tensors");
  std::vector<TensorSpec> specs(count);
  for (int64_t i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(const auto given, Unpack(tensors, i, "offload_tensor"));
    if (given.name == nullptr || given.dimensions < 0 || given.dimensions > kMaxDimensions ||
        (given.dimensions > 0 && given.shape == nullptr)) {
      return Invalid("tensor ", i, " needs a name, and a shape of 0 to ", kMaxDimensions,
                     " dimensions");
    }
    if ((given.flags & ~int64_t{OFFLOAD_SHARDED | OFFLOAD_DUPLICATE}) != 0) {
      return Invalid("tensor ", i, " has unknown flags");
    }
    ASSIGN_OR_RETURN(specs[i].part, distribution.PartOf(i, {given.part_begin, given.part_count}));
    if (given.part_range_count < 0 || given.part_range_count > kMaxRanges ||
        (given.part_range_count > 0 && (given.part_ranges == nullptr || !specs[i].part))) {
      return Invalid("tensor ", i, " may have up to ", kMaxRanges, " part_ranges, if presharded");
    }
    specs[i].ranges.assign(given.part_ranges, given.part_ranges + 3 * given.part_range_count);
    wire::Tensor& description = specs[i].description;
    description.set_name(given.name);
    description.set_alias(Text(given.alias));
    description.mutable_shape()->Add(given.shape, given.shape + given.dimensions);
    description.set_dtype(given.dtype);
    description.set_slot_dtype(given.grad_dtype == 0 ? given.dtype : given.grad_dtype);
    description.set_group(given.group);
    specs[i].weights = given.weights;
    specs[i].sharded = (given.flags & OFFLOAD_SHARDED) != 0;
    specs[i].duplicate = (given.flags & OFFLOAD_DUPLICATE) != 0;
  }
  return specs;
}

GivenStep ParseStep(const offload_step_options* options) {
  ASSIGN_OR_RETURN(const auto given, Unpack(options, 0, "offload_step_options"));
  if (!(given.max_grad_norm >= 0)) return Invalid("max_grad_norm is ", given.max_grad_norm);
  if (given.group_count < 0 || given.group_count > kMaxGroups) {
    return Invalid("a step may have 0 to ", kMaxGroups, " groups");
  }
  if (given.extra_bytes < 0 || given.extra_bytes > kMaxExtraBytes ||
      (given.extra_bytes > 0 && given.extra == nullptr)) {
    return Invalid("extra has ", given.extra_bytes, " bytes; it must be readable and at most ",
                   kMaxExtraBytes);
  }
  StepOptions step = {.stream = given.stream, .overflowed = given.overflowed != 0};
  // A bound that no float reaches never clips.
  step.prepare.set_max_grad_norm(given.max_grad_norm < FLT_MAX ? given.max_grad_norm : 0);
  step.prepare.set_notes(Text(given.notes));
  step.prepare.set_loss_scale(given.loss_scale == 0 ? 1 : given.loss_scale);
  if (given.extra_bytes > 0) step.prepare.set_extra(given.extra, given.extra_bytes);
  for (int64_t i = 0; i < given.group_count; ++i) {
    ASSIGN_OR_RETURN(const auto settings, Unpack(given.groups, i, "offload_group"));
    wire::Group& group = *step.prepare.add_groups();
    group.set_lr(settings.lr);
    group.set_beta1(settings.beta1);
    group.set_beta2(settings.beta2);
    group.set_eps(settings.eps);
    group.set_weight_decay(settings.weight_decay);
    group.set_decoupled(settings.l2_decay == 0);
    group.set_maximize(settings.maximize != 0);
    group.set_no_bias_correction(settings.no_bias_correction != 0);
    group.set_nesterov(settings.nesterov != 0);
    group.set_dampening(settings.dampening);
    group.set_lr_decay(settings.lr_decay);
    group.set_initial_sum(settings.initial_sum);
  }
  return step;
}

Status WriteSettings(Job& job, std::vector<offload_group>& groups, offload_step_options* to) {
  if (to == nullptr) return {};
  if (to->struct_size < kFirstSize<offload_step_options>) {
    return Invalid("set struct_size to sizeof(offload_step_options)");
  }
  const wire::Prepare& settings = job.stepper().settings();
  groups.resize(settings.groups_size());
  auto* bytes = reinterpret_cast<char*>(groups.data());
  for (const wire::Group& g : settings.groups()) {
    const offload_group group = {GroupSizeBeside(*to),
                                 g.lr(),
                                 g.beta1(),
                                 g.beta2(),
                                 g.eps(),
                                 g.weight_decay(),
                                 g.decoupled() ? 0 : 1,
                                 g.maximize() ? 1 : 0,
                                 g.no_bias_correction() ? 1 : 0,
                                 g.nesterov() ? 1 : 0,
                                 g.dampening(),
                                 g.lr_decay(),
                                 g.initial_sum()};
    bytes = static_cast<char*>(mempcpy(bytes, &group, group.struct_size));
  }
  const offload_step_options options = {.struct_size = to->struct_size,
                                        .groups = groups.data(),
                                        .group_count = std::ssize(groups),
                                        .max_grad_norm = settings.max_grad_norm(),
                                        .loss_scale = settings.loss_scale(),
                                        .extra = settings.extra().data(),
                                        .extra_bytes = std::ssize(settings.extra()),
                                        .notes = settings.notes().c_str(),
                                        .optimizer = job.options().algorithm};
  memcpy(to, &options, std::min(to->struct_size, sizeof options));
  return {};
}

Status CheckResult(const offload_step_result* to) {
  if (to == nullptr || to->struct_size >= kFirstSize<offload_step_result>) return {};
  return Invalid("set struct_size to sizeof(offload_step_result)");
}

void WriteResult(offload_step_result result, offload_step_result* to) {
  if (to == nullptr) return;
  result.struct_size = to->struct_size;
  memcpy(to, &result, std::min(to->struct_size, sizeof result));
}

}  // namespace offloadd
