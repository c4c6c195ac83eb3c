// Opening, growing and closing a job, and the access to its state.
#include "client/job/job.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/text.h"
#include "proto/limits.h"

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
  return tensor.part ? tensor.part->count == 0
                     : std::ranges::count(tensor.description.shape(), 0) > 0;
}

// `parts` has each rank's Share of every tensor.
Status CheckParts(const std::vector<TensorSpec>& tensors, const std::vector<std::string>& parts) {
  std::vector<std::string_view> rests(parts.begin(), parts.end());
  for (const TensorSpec& tensor : tensors) {
    std::vector<Share> shares;
    for (std::string_view& rest : rests) {
      if (const auto share = TakeBytes<Share>(rest); share.count != 0) shares.push_back(share);
    }
    std::ranges::sort(shares, {}, &Share::offset);
    int64_t end = 0;
    for (const Share& s : shares) end = s.offset == end && end >= 0 ? end + s.count : -1;
    if (end != *CheckTensor(tensor.description)) {
      return Invalid("the ranks' parts do not make up tensor ", Quoted(tensor.name()));
    }
  }
  return {};
}

}  // namespace

Job::Job(std::unique_ptr<Rig> rig, JobOptions options)
    : rig_(std::move(rig)),
      options_(std::move(options)),
      council_(*rig_),
      plan_(rig_->buckets().rank(), rig_->buckets().size(), options_.bucket_elements),
      watch_(*rig_, plan_, options_.watch_weights),
      outbound_(*rig_, council_, plan_, options_.accumulate),
      inbound_(*rig_, plan_, watch_),
      state_(*rig_, council_, plan_) {
  settings_.set_loss_scale(1);
}

Status Job::Open(Tensors tensors) {
  RETURN_IF_ERROR(rig_->Start());
  RETURN_IF_ERROR(council_.Start());
  RETURN_IF_ERROR(inbound_.Open());
  RETURN_IF_ERROR(CompareOptions());
  if (options_.attach || !options_.resume_folder.empty()) return Resume(std::move(tensors));
  return OpenNew(std::move(tensors), wire::MODE_CREATE);
}

// Also settles on an id.
Status Job::CompareOptions() {
  std::string mine;
  AppendBytes(mine, uint64_t{std::random_device()()} << 32 | std::random_device()());
  absl::StrAppend(&mine, presharded() ? "presharded " : "", "job ", Quoted(options_.name), " with ",
                  RuleOf(options_.algorithm).name, options_.attach ? ", attaching" : "",
                  options_.resume_folder.empty() ? "" : ", resuming from a folder");
  ASSIGN_OR_RETURN(const Council::Grid all, council_.GatherAll(mine));
  std::string_view first = all[0][0];
  identity_.set_job_id(TakeBytes<uint64_t>(first));
  for (const auto& stage : all) {
    for (const std::string& theirs : stage) {
      if (theirs.substr(sizeof(uint64_t)) == first) continue;
      return Invalid("the ranks differ: one opens ", std::string(first), " and another ",
                     theirs.substr(sizeof(uint64_t)));
    }
  }
  return CheckJobName(options_.name);
}

Status Job::OpenNew(Tensors tensors, wire::Mode mode) {
  // All shards exist before any takes memory, so that those on one node can share it.
  RETURN_IF_ERROR(council_.AgreeAll(Connect(mode)));
  return council_.Agree(rig_->model(), Add(std::move(tensors), options_.stream));
}

Status Job::Connect(wire::Mode mode) {
  identity_.set_version(kProtocolVersion);
  identity_.set_mode(mode);
  identity_.set_name(options_.name);
  identity_.set_program(std::string(program_invocation_short_name).substr(0, 200));
  identity_.set_rank(rig_->data().rank());
  identity_.set_world_size(rig_->data().size());
  identity_.set_model_parallel_rank(rig_->model().rank());
  identity_.set_model_parallel_size(rig_->model().size());
  identity_.set_accumulate(options_.accumulate);
  identity_.set_storage(options_.storage);
  identity_.set_algorithm(options_.algorithm);
  identity_.set_bucket_elements(plan_.bucket_elements());
  identity_.set_timeout_seconds(rig_->patience().timeout.count());
  ASSIGN_OR_RETURN(const Address address, Address::Resolve(options_.address, options_.nvme_dir));
  const std::optional<int> node = rig_->device().NearestNode();
  if (node && !address.socket.empty()) identity_.set_numa_node(*node);
  ASSIGN_OR_RETURN(auto transport,
                   offloadd::Connect(address, identity_, rig_->device(), rig_->patience()));
  rig_->set_transport(std::move(transport));
  return {};
}

void Job::Close(std::unique_ptr<Job> job, Ending ending) {
  if (job->saving_) {
    if (ending == Ending::kBroken) job->saving_->Cancel();
    job->saving_->Wait(job->rig_->patience()).IgnoreError();
  }
  if (ending != Ending::kBroken && job->rig_->connected()) {
    wire::Request request;
    request.mutable_close()->set_keep(ending == Ending::kKeep);
    request.mutable_close()->set_clean(ending == Ending::kKeep);
    // A script should not hang at its end because the service was stopped.
    if (job->rig_->AwaitCourier().ok()) {
      job->rig_->transport().session().set_restart_patience(Seconds(5));
      job->rig_->Call(request).IgnoreError();
    }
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

StatusOr<int64_t> Job::IndexOf(int64_t tensor) const {
  if (tensor >= 0 && tensor < plan_.tensor_count()) return plan_index_[tensor];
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

Status Job::CheckTensors(const Tensors& tensors) const {
  RETURN_IF_ERROR(tensors.status());
  for (const TensorSpec& tensor : *tensors) {
    ASSIGN_OR_RETURN(const int64_t size, CheckTensor(tensor.description));
    if (const Share part = tensor.part.value_or(Share());
        part.offset < 0 || part.count < 0 || part.count > size - part.offset) {
      return Invalid("this rank's part lies outside tensor ", Quoted(tensor.name()));
    }
    RETURN_IF_ERROR(CheckArray(tensor, "weights", tensor.weights, tensor.dtype()));
  }
  return {};
}

Status Job::CompareTensors(const std::vector<TensorSpec>& tensors) {
  std::vector<std::string> lines = {absl::StrCat("buckets of ", plan_.bucket_elements(),
                                                 " elements",
                                                 options_.accumulate ? " and accumulation" : "")};
  for (size_t i = 0; rig_->data().size() > 1 && i < tensors.size(); ++i) {
    lines.push_back(Describe(tensors[i]));
  }
  RETURN_IF_ERROR(council_.Compare(rig_->data(), lines));
  if (!presharded()) return {};
  std::string mine;
  for (const TensorSpec& tensor : tensors) AppendBytes(mine, *tensor.part);
  ASSIGN_OR_RETURN(const auto parts, council_.Gather(rig_->data(), mine));
  return CheckParts(tensors, parts);
}

Status Job::CheckAlgorithm(wire::Algorithm theirs, const std::string& source) const {
  if (theirs == options_.algorithm) return {};
  return Invalid(source, " is of ",
                 (IsAlgorithm(theirs) ? RuleOf(theirs).name : "an unknown optimizer"), ", not ",
                 RuleOf(options_.algorithm).name);
}

Status Job::Add(Tensors tensors, Stream stream) {
  if (outbound_.in_pass()) return Invalid("tensors cannot be added inside a backward pass");
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(rig_->AwaitCourier());
  RETURN_IF_ERROR(council_.Announce(Council::Intent::kAdd).status());
  Status status = ScanForEdits(stream);
  status.Update(CheckTensors(tensors));
  RETURN_IF_ERROR(council_.Agree(rig_->data(), status));
  RETURN_IF_ERROR(CompareTensors(*tensors));

  const int64_t first = plan_.tensor_count();
  RETURN_IF_ERROR(Extend(*std::move(tensors)));
  // The shard has grown, and without their weights its new tensors are of no use.
  return council_.Agree(rig_->data(), Fatal(TakeNewWeights(first)));
}

Status Job::TakeNewWeights(int64_t first) {
  PlanGrew();
  RETURN_IF_ERROR(watch_.Scan(edited_));
  WriteBatch batch(*rig_);
  for (int64_t tensor = first; tensor < plan_.tensor_count(); ++tensor) {
    plan_index_.push_back(tensor);
    RETURN_IF_ERROR(state_.TakeWeights(tensor, false, batch));
    edited_[tensor] = 0;
  }
  return batch.Flush();
}

void Job::PlanGrew() {
  outbound_.PlanGrew();
  edited_.resize(plan_.tensor_count());
  ever_edited_.resize(plan_.tensor_count());
  master_written_.resize(plan_.tensor_count());
}

// Grows the plan and the shard on all ranks, or on none.
Status Job::Extend(std::vector<TensorSpec> tensors) {
  wire::Request request;
  Status status = plan_.Append(std::move(tensors), *request.mutable_add());
  const bool planned = status.ok();
  if (planned) status = rig_->transport().Add(request, plan_.largest_slice_bytes());
  const bool admitted = status.ok();
  if (status.ok()) status = rig_->GrowBuffers(plan_.largest_slice_bytes() * rig_->buckets().size());
  if (status.ok()) status = watch_.Grow();
  status = council_.Agree(rig_->data(), status);
  if (status.ok()) return {};
  if (planned) plan_.UndoAppend();
  if (admitted) RETURN_IF_ERROR(rig_->transport().Retract(request.add().number()));
  return status;
}

Status Job::ScanForEdits(Stream stream) {
  RETURN_IF_ERROR(rig_->FollowCaller(stream));
  RETURN_IF_ERROR(Fatal(watch_.Scan(edited_)));  // Half a scan would leave its sums wrong.
  for (size_t t = 0; has_stepped_ && t < edited_.size(); ++t) ever_edited_[t] |= edited_[t];
  return {};
}

Status Job::SkipNextScan(int64_t tensor) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  watch_.SkipOnce(tensor);
  return {};
}

Status Job::CheckEdits() const {
  size_t tensor = just_resumed_ ? edited_.find('\1') : Flags::npos;
  while (tensor != Flags::npos && ever_edited_[tensor] != 0)
    tensor = edited_.find('\1', tensor + 1);
  if (tensor == Flags::npos) return {};
  return Invalid("the weights of ", Quoted(plan_.tensor(static_cast<int64_t>(tensor)).name()),
                 " were overwritten after the job resumed at step ", last_step_.number,
                 ", which would undo its training. Load or initialize the model's weights before "
                 "making the optimizer");
}

Status Job::MergeEdits(const Flags& edited) {
  WriteBatch batch(*rig_);
  bool warned = false;
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    if (edited[tensor] == 0) continue;
    const bool checks = master_written_[tensor] != 0 && !warned;
    if (checks) RETURN_IF_ERROR(batch.Flush());
    const int64_t before = batch.replaced();
    RETURN_IF_ERROR(state_.TakeWeights(tensor, true, batch));
    if (checks) RETURN_IF_ERROR(batch.Flush());
    if (checks && batch.replaced() > before) {
      warned = true;
      Log("warning: the weights of ", Quoted(plan_.tensor(tensor).name()),
          " are not those of the optimizer state that was loaded. Training goes on from the "
          "weights; to resume a run, load the model's state too.");
    }
    edited_[tensor] = master_written_[tensor] = 0;
  }
  return batch.Flush();
}

Status Job::Refresh(Stream stream) {
  RETURN_IF_ERROR(inbound_.Drain());
  RETURN_IF_ERROR(ScanForEdits(stream));
  RETURN_IF_ERROR(CheckEdits());
  if (!watch_.enabled()) std::ranges::fill(edited_, 1);
  return Fatal(MergeEdits(Flags(edited_)));
}

Status Job::Rebind(int64_t tensor, void* weights) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  RETURN_IF_ERROR(
      CheckArray(plan_.tensor(tensor), "weights", weights, plan_.tensor(tensor).dtype()));
  RETURN_IF_ERROR(inbound_.Drain());
  plan_.set_weights(tensor, weights);
  return {};
}

Status Job::AgreeOn(Council::Intent intent, bool spans_model, const Status& mine) {
  if (intent == Council::Intent::kRead && !rig_->lockstep()) return mine;
  if (rig_->lockstep() && outbound_.in_pass())
    return Invalid("this cannot be done inside a backward pass");
  RETURN_IF_ERROR(inbound_.Drain());
  if (spans_model) return council_.AnnounceAll(intent, mine);
  RETURN_IF_ERROR(council_.Announce(intent).status());
  return council_.Agree(rig_->data(), mine);
}

Status Job::CheckValues(int64_t tensor, const float* values) const {
  return values != nullptr || IsEmpty(plan_.tensor(tensor)) ? Status() : Invalid("values is null");
}

Status Job::Read(int64_t tensor, wire::State state, float* values) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  RETURN_IF_ERROR(CheckValues(tensor, values));
  if (rig_->lockstep() && outbound_.in_pass())
    return Invalid("state cannot be read inside a backward pass");
  RETURN_IF_ERROR(inbound_.Drain());
  if (rig_->lockstep()) RETURN_IF_ERROR(council_.Announce(Council::Intent::kRead).status());
  return state_.Read(tensor, state, values);
}

Status Job::Write(int64_t tensor, wire::State state, const float* values) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  RETURN_IF_ERROR(CheckValues(tensor, values));
  RETURN_IF_ERROR(inbound_.Drain());
  if (state == wire::STATE_MASTER) master_written_[tensor] = 1;
  just_resumed_ = false;
  return Fatal(state_.Write(tensor, state, values));
}

StatusOr<int64_t> Job::Count(const wire::Count& count) {
  RETURN_IF_ERROR(inbound_.Drain());
  wire::Request request;
  *request.mutable_count() = count;
  if (count.tensor() != OFFLOAD_ALL) {
    ASSIGN_OR_RETURN(const int64_t tensor, IndexOf(count.tensor()));
    request.mutable_count()->set_tensor(tensor);
  }
  ASSIGN_OR_RETURN(const wire::Reply reply, rig_->Call(request));
  if (count.tensor() == OFFLOAD_ALL) last_step_.number = reply.steps();
  return reply.steps();
}

}  // namespace offloadd
