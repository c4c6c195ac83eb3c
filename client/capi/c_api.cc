// The entry points of offload.h.
#include "client/capi/c_structs.h"
#include "client/capi/job_handle.h"
#include "proto/limits.h"

using offloadd::CallHeldJob;
using offloadd::CallJob;
using offloadd::CallTrainingJob;
using offloadd::Invalid;
using offloadd::Job;
using offloadd::Status;
using offloadd::Translate;

struct offload_saving {
  const pid_t owner = getpid();
  std::shared_ptr<offloadd::BackgroundSave> saving;
};

namespace {

offloadd::StatusOr<offloadd::wire::State> ParseState(const Job& job, offload_state state) {
  if (offloadd::IndexOfState(job.options().rule(), state) < 0) {
    return state == OFFLOAD_AVERAGE ? Invalid("the job keeps no average")
                                    : Invalid("unknown state ", state);
  }
  return static_cast<offloadd::wire::State>(state);
}

}  // namespace

offload_status offload_open(const offload_options* options, const offload_tensor* tensors,
                            int64_t count, offload_job** job) {
  return offloadd::OpenJob(
      options, [&](Job& j) { return offloadd::ParseTensors(tensors, count, j.distribution()); },
      job);
}

offload_status offload_add(offload_job* job, const offload_tensor* tensors, int64_t count,
                           void* stream) {
  return CallTrainingJob(job, [&](Job& j) {
    return j.tensors().Add(offloadd::ParseTensors(tensors, count, j.distribution()), stream);
  });
}

offload_status offload_expect(offload_job* job, const offload_step_options* options) {
  return CallHeldJob(job, [&](Job& j) { return j.stepper().Expect(offloadd::ParseStep(options)); });
}

offload_status offload_send(offload_job* job, int64_t tensor, const void* grad, offload_dtype dtype,
                            void* stream) {
  return CallTrainingJob(job, [&](Job& j) {
    if (!offloadd::IsDType(dtype)) return Invalid("unknown dtype ", dtype);
    return j.stepper().Send(tensor, grad, static_cast<offloadd::DType>(dtype), stream);
  });
}

offload_status offload_end_pass(offload_job* job) {
  return CallTrainingJob(job, [](Job& j) { return j.stepper().EndPass(); });
}

offload_status offload_discard(offload_job* job, int64_t tensor) {
  return CallJob(job, [&](Job& j) { return j.stepper().Discard(tensor); });
}

offload_status offload_step(offload_job* job, const offload_step_options* options,
                            offload_step_result* result) {
  return CallTrainingJob(job, [&](Job& j) -> Status {
    RETURN_IF_ERROR(offloadd::CheckResult(result));
    RETURN_IF_ERROR(j.stepper().Step(offloadd::ParseStep(options)));
    offloadd::WriteResult(j.stepper().last_step(), result);
    return {};
  });
}

offload_status offload_wait(offload_job* job, int64_t tensor, void* stream) {
  return CallJob(job, [&](Job& j) { return j.stepper().Wait(tensor, stream); });
}

offload_status offload_synchronize(offload_job* job) {
  return CallJob(job, [](Job& j) { return j.stepper().Synchronize(); });
}

offload_status offload_last_step(offload_job* job, offload_step_result* result) {
  return CallJob(job, [&](Job& j) -> Status {
    RETURN_IF_ERROR(offloadd::CheckResult(result));
    offloadd::WriteResult(j.stepper().last_step(), result);
    return {};
  });
}

offload_status offload_refresh(offload_job* job, void* stream) {
  return CallHeldJob(job, [&](Job& j) { return j.edits().Refresh(stream); });
}

offload_status offload_rebind(offload_job* job, int64_t tensor, void* weights) {
  return CallJob(job, [&](Job& j) { return j.tensors().Rebind(tensor, weights); });
}

offload_status offload_release(offload_job* job, int32_t weights_too, void* stream) {
  return CallJob(job, [&](Job& j) -> Status {
    RETURN_IF_ERROR(j.average().CheckNotShown());
    return j.memory().Release(weights_too != 0, stream);
  });
}

offload_status offload_reacquire(offload_job* job, void* stream) {
  return CallJob(job, [&](Job& j) { return j.memory().Reacquire(stream); });
}

offload_status offload_show_average(offload_job* job, int32_t average, void* stream) {
  return CallHeldJob(job, [&](Job& j) { return j.average().Show(average != 0, stream); });
}

offload_status offload_read(offload_job* job, int64_t tensor, offload_state state, float* values) {
  return CallHeldJob(job, [&](Job& j) -> Status {
    ASSIGN_OR_RETURN(const auto which, ParseState(j, state));
    return j.state().Read(tensor, which, values);
  });
}

offload_status offload_write(offload_job* job, int64_t tensor, offload_state state,
                             const float* values) {
  return CallTrainingJob(job, [&](Job& j) -> Status {
    ASSIGN_OR_RETURN(const auto which, ParseState(j, state));
    return j.state().Write(tensor, which, values);
  });
}

offload_status offload_get_steps(offload_job* job, int64_t tensor, int64_t* steps) {
  return CallJob(job, [&](Job& j) -> Status {
    if (steps == nullptr) return Invalid("the place for the steps is null");
    offloadd::wire::Count count;
    count.set_tensor(tensor);
    ASSIGN_OR_RETURN(*steps, j.stepper().Count(count));
    return {};
  });
}

offload_status offload_set_steps(offload_job* job, int64_t tensor, int64_t steps) {
  return CallJob(job, [&](Job& j) {
    offloadd::wire::Count count;
    count.set_tensor(tensor);
    count.set_set(true);
    count.set_steps(steps);
    return j.stepper().Count(count).status();
  });
}

offload_status offload_save(offload_job* job, const char* folder,
                            const offload_step_options* settings, offload_saving** saving) {
  auto started = std::make_unique<offload_saving>();
  if (saving != nullptr) *saving = nullptr;
  const offload_status status = CallJob(job, [&](Job& j) -> Status {
    const auto given =
        settings == nullptr ? std::nullopt : std::optional(offloadd::ParseStep(settings));
    ASSIGN_OR_RETURN(started->saving, j.saver().Start(folder, given));
    return saving == nullptr ? j.saver().Finish() : Status();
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
  return CallTrainingJob(job, [&](Job& j) { return j.loader().Load(folder, stream); });
}

offload_status offload_restored(offload_job* job, offload_source* source,
                                offload_step_options* settings) {
  return CallJob(job, [&](Job& j) {
    job->mutex.AssertHeld();
    if (source != nullptr) *source = j.loader().source();
    return offloadd::WriteSettings(j, job->groups, settings);
  });
}

offload_status offload_close(offload_job* job) {
  return offloadd::CloseJob(job, Job::Ending::kFree);
}
offload_status offload_detach(offload_job* job) {
  return offloadd::CloseJob(job, Job::Ending::kKeep);
}

const char* offload_last_error() { return offloadd::LastError(); }

const char* offload_version() { return offloadd::kVersion; }
