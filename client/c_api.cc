// The C API's entry points: locking, the latch on fatal errors, and the one translation of errors.
#include <unistd.h>

#include "client/c_structs.h"
#include "proto/limits.h"

using offloadd::Invalid;
using offloadd::Job;
using offloadd::Status;

struct offload_job {
  const pid_t owner = getpid();
  std::mutex mutex;
  std::unique_ptr<Job> job;
  Status fatal;
  std::vector<offload_group> groups;  // What offload_restored gave out.
};

struct offload_saving {
  const pid_t owner = getpid();
  std::shared_ptr<offloadd::Saving> saving;
};

namespace {

thread_local std::string last_error;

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
    case offloadd::kFileError:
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

Status Use(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  if (handle == nullptr) return Invalid("the job is null");
  if (handle->owner != getpid()) return Invalid("a forked child cannot use its parent's job");
  const std::lock_guard lock(handle->mutex);
  RETURN_IF_ERROR(handle->fatal);
  Status status = Catching([&] { return call(*handle->job); });
  if (!offloadd::IsRefusal(status)) handle->fatal = status;
  if (absl::IsAborted(status)) handle->job->Abort();
  return status;
}

offload_status Call(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  return Translate(Use(handle, call));
}

offloadd::StatusOr<offloadd::wire::State> ParseState(const Job& job, offload_state state) {
  if (state < OFFLOAD_MASTER || state >= OFFLOAD_MASTER + job.states())
    return Invalid("unknown state ", state);
  return static_cast<offloadd::wire::State>(state);
}

offload_status Close(offload_job* job, Job::Ending ending) {
  if (job == nullptr || job->owner != getpid()) return OFFLOAD_OK;
  const std::unique_ptr<offload_job> handle(job);
  // An earlier failure was reported when it happened.
  Status status = job->fatal.ok() ? Use(job, [](Job& j) { return j.Synchronize(); }) : Status();
  status.Update(Catching([&] {
    Job::Close(std::move(job->job), job->fatal.ok() ? ending : Job::Ending::kBroken);
    return Status();
  }));
  return Translate(status);
}

}  // namespace

offload_status offload_open(const offload_options* options, const offload_tensor* tensors,
                            int64_t count, offload_job** job) {
  return Translate(Catching([&]() -> Status {
    if (job == nullptr) return Invalid("the place for the job is null");
    *job = nullptr;
    auto handle = std::make_unique<offload_job>();
    ASSIGN_OR_RETURN(handle->job, offloadd::MakeJob(options));
    Status status = Use(handle.get(), [&](Job& j) {
      return j.Open(offloadd::ParseTensors(tensors, count, j.presharded()));
    });
    if (status.ok()) {
      *job = handle.release();
    } else {
      // A shard that this call made has nothing worth its name.
      const bool frees = !handle->job->attached() && !absl::IsDataLoss(status);
      Job::Close(std::move(handle->job), frees ? Job::Ending::kFree : Job::Ending::kBroken);
    }
    return status;
  }));
}

offload_status offload_add(offload_job* job, const offload_tensor* tensors, int64_t count,
                           void* stream) {
  return Call(job, [&](Job& j) {
    return j.Add(offloadd::ParseTensors(tensors, count, j.presharded()), stream);
  });
}

offload_status offload_send(offload_job* job, int64_t tensor, const void* grad, offload_dtype dtype,
                            void* stream) {
  return Call(job, [&](Job& j) {
    if (!offloadd::IsDType(dtype)) return Invalid("unknown dtype ", dtype);
    return j.Send(tensor, grad, static_cast<offloadd::DType>(dtype), stream);
  });
}

offload_status offload_end_pass(offload_job* job) {
  return Call(job, [](Job& j) { return j.EndPass(); });
}

offload_status offload_discard(offload_job* job, int64_t tensor) {
  return Call(job, [&](Job& j) { return j.Discard(tensor); });
}

offload_status offload_step(offload_job* job, const offload_step_options* options,
                            offload_step_result* result) {
  return Call(job, [&](Job& j) -> Status {
    RETURN_IF_ERROR(offloadd::CheckResult(result));
    RETURN_IF_ERROR(j.Step(offloadd::ParseStep(options)));
    offloadd::WriteResult(j.last_step(), result);
    return {};
  });
}

offload_status offload_wait(offload_job* job, int64_t tensor, void* stream) {
  return Call(job, [&](Job& j) { return j.Wait(tensor, stream); });
}

offload_status offload_synchronize(offload_job* job) {
  return Call(job, [](Job& j) { return j.Synchronize(); });
}

offload_status offload_last_step(offload_job* job, offload_step_result* result) {
  return Call(job, [&](Job& j) -> Status {
    RETURN_IF_ERROR(offloadd::CheckResult(result));
    offloadd::WriteResult(j.last_step(), result);
    return {};
  });
}

offload_status offload_refresh(offload_job* job, void* stream) {
  return Call(job, [&](Job& j) { return j.Refresh(stream); });
}

offload_status offload_rebind(offload_job* job, int64_t tensor, void* weights) {
  return Call(job, [&](Job& j) { return j.Rebind(tensor, weights); });
}

offload_status offload_read(offload_job* job, int64_t tensor, offload_state state, float* values) {
  return Call(job, [&](Job& j) -> Status {
    ASSIGN_OR_RETURN(const auto which, ParseState(j, state));
    return j.Read(tensor, which, values);
  });
}

offload_status offload_write(offload_job* job, int64_t tensor, offload_state state,
                             const float* values) {
  return Call(job, [&](Job& j) -> Status {
    ASSIGN_OR_RETURN(const auto which, ParseState(j, state));
    return j.Write(tensor, which, values);
  });
}

offload_status offload_get_steps(offload_job* job, int64_t tensor, int64_t* steps) {
  return Call(job, [&](Job& j) -> Status {
    if (steps == nullptr) return Invalid("the place for the steps is null");
    offloadd::wire::Count count;
    count.set_tensor(tensor);
    ASSIGN_OR_RETURN(*steps, j.Count(count));
    return {};
  });
}

offload_status offload_set_steps(offload_job* job, int64_t tensor, int64_t steps) {
  return Call(job, [&](Job& j) {
    offloadd::wire::Count count;
    count.set_tensor(tensor);
    count.set_set(true);
    count.set_steps(steps);
    return j.Count(count).status();
  });
}

offload_status offload_save(offload_job* job, const char* folder,
                            const offload_step_options* settings, offload_saving** saving) {
  auto started = std::make_unique<offload_saving>();
  if (saving != nullptr) *saving = nullptr;
  const offload_status status = Call(job, [&](Job& j) -> Status {
    const auto given =
        settings == nullptr ? std::nullopt : std::optional(offloadd::ParseStep(settings));
    ASSIGN_OR_RETURN(started->saving, j.Save(folder, given));
    return saving == nullptr ? j.FinishSave() : Status();
  });
  if (status == OFFLOAD_OK && saving != nullptr) *saving = started.release();
  return status;
}

offload_status offload_save_wait(offload_saving* saving) {
  if (saving == nullptr) return Translate(Invalid("the save is null"));
  if (saving->owner != getpid()) return Translate(Invalid("a forked child cannot wait for a save"));
  return Translate(std::unique_ptr<offload_saving>(saving)->saving->Wait());
}

offload_status offload_load(offload_job* job, const char* folder, void* stream) {
  return Call(job, [&](Job& j) { return j.Load(folder, stream); });
}

offload_status offload_restored(offload_job* job, offload_source* source,
                                offload_step_options* settings) {
  return Call(job, [&](Job& j) {
    if (source != nullptr) *source = j.source();
    return offloadd::WriteSettings(j, job->groups, settings);
  });
}

offload_status offload_close(offload_job* job) { return Close(job, Job::Ending::kFree); }
offload_status offload_detach(offload_job* job) { return Close(job, Job::Ending::kKeep); }

const char* offload_last_error() { return last_error.c_str(); }

const char* offload_version() { return offloadd::kVersion; }
