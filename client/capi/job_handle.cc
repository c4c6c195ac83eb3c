#include "client/capi/job_handle.h"

#include "client/capi/c_structs.h"

namespace offloadd {
namespace {

thread_local std::string last_error;

}  // namespace

const char* LastError() { return last_error.c_str(); }

offload_status Translate(const Status& status) {
  if (status.ok()) return OFFLOAD_OK;
  last_error = std::string(status.message());
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
      return OFFLOAD_INVALID;
    case absl::StatusCode::kResourceExhausted:
      return OFFLOAD_CAPACITY;
    case absl::StatusCode::kUnavailable:
      return OFFLOAD_UNAVAILABLE;
    case absl::StatusCode::kDataLoss:
      return OFFLOAD_DATA_LOSS;
    case absl::StatusCode::kAborted:
      return OFFLOAD_PEER_LOST;
    case kFileError:
      return OFFLOAD_STORAGE;
    default:
      return OFFLOAD_FAILED;
  }
}

Status Catching(absl::FunctionRef<Status()> call) {
  try {
    return call();
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

offload_status CallLockedJob(offload_job& handle, absl::FunctionRef<Status(Job&)> call) {
  if (handle.fatal.ok()) {
    Job& job = *handle.job;
    const WaitLimit& limit = job.context().wait_limit();
    const Status status =
        limit.cancelled() ? absl::CancelledError("") : Catching([&] { return call(job); });
    if (status.ok() || IsRefusal(status)) return Translate(status);
    handle.cancelled = limit.cancelled();
    handle.fatal = handle.cancelled ? absl::AbortedError("the job was cancelled") : status;
    if (absl::IsAborted(handle.fatal)) job.context().AbortCollectives();
  }
  const offload_status failure = Translate(handle.fatal);
  return handle.cancelled ? OFFLOAD_CANCELLED : failure;
}

offload_status CallJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  if (handle == nullptr) return Translate(Invalid("the job is null"));
  if (handle->owner != getpid())
    return Translate(Invalid("a forked child cannot use its parent's job"));
  const absl::MutexLock lock(&handle->mutex);
  return CallLockedJob(*handle, call);
}

offload_status CallTrainingJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  return CallHeldJob(handle, [&](Job& job) -> Status {
    RETURN_IF_ERROR(job.average().CheckNotShown());
    return call(job);
  });
}

offload_status CallHeldJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  return CallJob(handle, [&](Job& job) -> Status {
    RETURN_IF_ERROR(job.memory().CheckHeld());
    return call(job);
  });
}

offload_status OpenJob(const offload_options* options, absl::FunctionRef<GivenTensors(Job&)> parse,
                       offload_job** job) {
  offload_status opened = OFFLOAD_OK;
  const Status status = Catching([&]() -> Status {
    if (job == nullptr) return Invalid("the place for the job is null");
    *job = nullptr;
    auto handle = std::make_unique<offload_job>();
    const absl::MutexLock lock(&handle->mutex);
    ASSIGN_OR_RETURN(handle->job, MakeJob(options));
    opened = CallLockedJob(*handle, [&](Job& j) { return j.Open(parse(j)); });
    if (opened == OFFLOAD_OK) {
      *job = handle.release();
    } else {
      // A shard that this call made has nothing worth its name.
      const bool frees = !handle->job->resumer().attached() && opened != OFFLOAD_DATA_LOSS;
      Job::Close(std::move(handle->job), frees ? Job::Ending::kFree : Job::Ending::kBroken);
    }
    return {};
  });
  return status.ok() ? opened : Translate(status);
}

offload_status CloseJob(offload_job* handle, Job::Ending ending) {
  if (handle == nullptr || handle->owner != getpid()) return OFFLOAD_OK;
  const std::unique_ptr<offload_job> owned(handle);
  const absl::MutexLock lock(&handle->mutex);
  // An earlier failure was reported when it happened.
  const offload_status status =
      handle->fatal.ok() ? CallLockedJob(*handle, [](Job& j) { return j.stepper().Synchronize(); })
                         : OFFLOAD_OK;
  if (!handle->fatal.ok()) ending = Job::Ending::kBroken;
  std::unique_ptr<Job> job = std::move(handle->job);
  const Status closed = Catching([&] {
    Job::Close(std::move(job), ending);
    return Status();
  });
  return status == OFFLOAD_OK ? Translate(closed) : status;
}

}  // namespace offloadd
