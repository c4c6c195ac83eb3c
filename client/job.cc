// Opening, growing and closing a job, and the access to its state. The steps are in job_step.cc.
#include "client/job.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/log.h"
#include "proto/text.h"

namespace offloadd {
namespace {

std::string Describe(const TensorSpec& tensor) {
  return absl::StrCat("tensor ", Quoted(tensor.name()), " [",
                      absl::StrJoin(tensor.description.shape(), ", "), "] ", NameOf(tensor.dtype()),
                      " with ", NameOf(tensor.slot_dtype()), " gradients in group ",
                      tensor.description.group(), tensor.sharded ? ", sharded" : "",
                      tensor.duplicate ? ", duplicate" : "");
}

bool IsEmpty(const TensorSpec& tensor) {
  return std::ranges::count(tensor.description.shape(), 0) > 0;
}

}  // namespace

Job::Job(std::unique_ptr<Rig> rig, JobOptions options)
    : rig_(std::move(rig)),
      options_(std::move(options)),
      council_(*rig_),
      plan_(rig_->data().rank(), rig_->data().size(), options_.bucket_elements),
      watch_(*rig_, plan_, options_.watch_weights),
      outbound_(*rig_, council_, plan_, options_.accumulate),
      inbound_(*rig_, plan_, watch_),
      state_(*rig_, council_, plan_) {}

Status Job::Open(Tensors tensors) {
  RETURN_IF_ERROR(rig_->Start());
  RETURN_IF_ERROR(council_.Start());
  Status status = council_.Agree(rig_->data(), Connect());
  if (status.ok()) status = Add(std::move(tensors), options_.stream);
  return council_.Agree(rig_->model(), status);
}

Status Job::Connect() {
  std::string id;
  AppendBytes(id, uint64_t{std::random_device()()} << 32 | std::random_device()());
  for (Collective* group : {&rig_->data(), &rig_->model()}) {
    ASSIGN_OR_RETURN(const auto ids, council_.Gather(*group, id));
    id = ids[0];
  }
  std::string_view id_bytes = id;
  wire::Open open;
  open.set_version(kProtocolVersion);
  open.set_job_id(TakeBytes<uint64_t>(id_bytes));
  open.set_program(std::string(program_invocation_short_name).substr(0, 200));
  open.set_rank(rig_->data().rank());
  open.set_world_size(rig_->data().size());
  open.set_model_parallel_rank(rig_->model().rank());
  open.set_accumulate(options_.accumulate);
  ASSIGN_OR_RETURN(const Address address, Address::Resolve(options_.address));
  const auto connect = address.socket.empty() ? ConnectRemote : ConnectLocal;
  ASSIGN_OR_RETURN(auto transport, connect(address, open, rig_->device(), rig_->timeout()));
  rig_->set_transport(std::move(transport));
  return {};
}

void Job::Close(std::unique_ptr<Job> job, bool healthy) {
  if (healthy) {
    wire::Request request;
    request.mutable_close();
    job->rig_->Call(request).IgnoreError();
  }
  if (!job->rig_->Shutdown()) {
    Log("warning: work is stuck on the device, so the job's buffers stay allocated");
    [[maybe_unused]] const Job* leaked = job.release();
  }
}

void Job::Abort() {
  rig_->data().Abort();
  rig_->model().Abort();
}

Status Job::CheckIndex(int64_t tensor) const {
  if (tensor >= 0 && tensor < plan_.tensor_count()) return {};
  return Invalid("there is no tensor ", tensor, " in a job of ", plan_.tensor_count());
}

Status Job::CheckArray(const TensorSpec& tensor, const char* role, const void* array,
                       DType dtype) const {
  if (IsEmpty(tensor)) return {};
  const bool usable = array != nullptr && reinterpret_cast<uintptr_t>(array) % SizeOf(dtype) == 0;
  Status status = usable ? rig_->device().CheckPointer(array) : Invalid("is null or misaligned");
  if (!absl::IsInvalidArgument(status)) return status;
  return Invalid("the pointer to the ", role, " of tensor ", Quoted(tensor.name()), " ",
                 status.message());
}

Status Job::Add(Tensors tensors, Stream stream) {
  if (outbound_.in_pass()) return Invalid("tensors cannot be added inside a backward pass");
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(rig_->AwaitCourier());
  RETURN_IF_ERROR(council_.Announce(Council::Intent::kAdd).status());
  RETURN_IF_ERROR(rig_->FollowCaller(stream));
  RETURN_IF_ERROR(watch_.Scan(edited_));

  Status status = tensors.status();
  std::vector<std::string> lines = {absl::StrCat("buckets of ", plan_.bucket_elements(),
                                                 " elements",
                                                 options_.accumulate ? " and accumulation" : "")};
  for (size_t i = 0; status.ok() && i < tensors->size(); ++i) {
    const TensorSpec& tensor = (*tensors)[i];
    status = CheckTensor(tensor.description).status();
    if (status.ok()) status = CheckArray(tensor, "weights", tensor.weights, tensor.dtype());
    if (rig_->lockstep()) lines.push_back(Describe(tensor));
  }
  RETURN_IF_ERROR(council_.Agree(rig_->data(), status));
  RETURN_IF_ERROR(council_.Compare(rig_->data(), lines));

  const int64_t first = plan_.tensor_count();
  RETURN_IF_ERROR(Extend(*std::move(tensors)));
  outbound_.PlanGrew();
  edited_.resize(plan_.tensor_count());
  master_written_.resize(plan_.tensor_count());
  RETURN_IF_ERROR(watch_.Scan(edited_));
  for (int64_t tensor = first; tensor < plan_.tensor_count(); ++tensor) {
    RETURN_IF_ERROR(state_.TakeWeights(tensor, false).status());
    edited_[tensor] = 0;
  }
  return {};
}

// Grows the plan and the shard on all ranks, or on none.
Status Job::Extend(std::vector<TensorSpec> tensors) {
  wire::Request request;
  Status status = plan_.Append(std::move(tensors), *request.mutable_add());
  const bool planned = status.ok();
  if (planned) status = rig_->transport().Add(request, plan_.largest_slice_bytes());
  const bool admitted = status.ok();
  if (status.ok()) status = rig_->GrowBuffers(plan_.largest_slice_bytes() * rig_->data().size());
  if (status.ok()) status = watch_.Grow();
  status = council_.Agree(rig_->data(), status);
  if (status.ok()) return {};
  if (planned) plan_.UndoAppend();
  if (admitted) RETURN_IF_ERROR(rig_->transport().Retract());
  return status;
}

Status Job::MergeEdits(const Flags& edited) {
  bool warned = false;
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    if (edited[tensor] == 0) continue;
    ASSIGN_OR_RETURN(const int64_t replaced, state_.TakeWeights(tensor, true));
    if (replaced > 0 && master_written_[tensor] != 0 && !std::exchange(warned, true)) {
      Log("warning: the weights of ", Quoted(plan_.tensor(tensor).name()),
          " are not those of the optimizer state that was loaded. Training goes on from the "
          "weights; to resume a run, load the model's state too.");
    }
    edited_[tensor] = master_written_[tensor] = 0;
  }
  return {};
}

Status Job::Refresh(Stream stream) {
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(rig_->FollowCaller(stream));
  if (!watch_.enabled()) std::ranges::fill(edited_, 1);
  RETURN_IF_ERROR(watch_.Scan(edited_));
  return MergeEdits(Flags(edited_));
}

Status Job::Rebind(int64_t tensor, void* weights) {
  RETURN_IF_ERROR(CheckIndex(tensor));
  RETURN_IF_ERROR(
      CheckArray(plan_.tensor(tensor), "weights", weights, plan_.tensor(tensor).dtype()));
  RETURN_IF_ERROR(inbound_.Drain());
  plan_.set_weights(tensor, weights);
  return {};
}

Status Job::CheckStateCall(int64_t tensor, const float* values) const {
  RETURN_IF_ERROR(CheckIndex(tensor));
  return values != nullptr || IsEmpty(plan_.tensor(tensor)) ? Status() : Invalid("values is null");
}

Status Job::Read(int64_t tensor, wire::State state, float* values) {
  RETURN_IF_ERROR(CheckStateCall(tensor, values));
  if (rig_->lockstep() && outbound_.in_pass())
    return Invalid("state cannot be read inside a backward pass");
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(council_.Announce(Council::Intent::kRead).status());
  return state_.Read(tensor, state, values);
}

Status Job::Write(int64_t tensor, wire::State state, const float* values) {
  RETURN_IF_ERROR(CheckStateCall(tensor, values));
  RETURN_IF_ERROR(inbound_.Drain());
  if (state == wire::STATE_MASTER) master_written_[tensor] = 1;
  return state_.Write(tensor, state, values);
}

StatusOr<int64_t> Job::Count(const wire::Count& count) {
  RETURN_IF_ERROR(inbound_.Drain());
  wire::Request request;
  *request.mutable_count() = count;
  ASSIGN_OR_RETURN(const wire::Reply reply, rig_->Call(request));
  if (count.tensor() == OFFLOAD_ALL) last_step_.number = reply.steps();
  return reply.steps();
}

}  // namespace offloadd
