#include "client/capi/binding_api.h"

#include "client/capi/c_structs.h"
#include "client/capi/job_handle.h"

namespace offloadd {
namespace {

Status RefusalOf(offload_status status, const char* why) {
  if (status == OFFLOAD_OK) return {};
  if (status == OFFLOAD_CAPACITY) return absl::ResourceExhaustedError(why);
  return status == OFFLOAD_STORAGE ? Error(kFileError, why) : Invalid(why);
}

offload_status TryJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call) {
  if (handle == nullptr || handle->owner != getpid()) return OFFLOAD_PRIVATE_WOULD_BLOCK;
  if (!handle->mutex.TryLock()) return OFFLOAD_PRIVATE_WOULD_BLOCK;
  bool finished = false;
  const offload_status status = CallLockedJob(*handle, [&](Job& job) -> Status {
    ASSIGN_OR_RETURN(finished, job.context().RunBriefly([&] { return call(job); }));
    return {};
  });
  handle->mutex.Unlock();
  return status != OFFLOAD_OK || finished ? status : OFFLOAD_PRIVATE_WOULD_BLOCK;
}

}  // namespace
}  // namespace offloadd

using offloadd::CallJob;
using offloadd::Job;
using offloadd::RefusalOf;

offload_status offload_private_try_send(offload_job* job, int64_t tensor, const void* grad,
                                        offload_dtype dtype, void* stream) {
  if (!offloadd::IsDType(dtype)) return OFFLOAD_PRIVATE_WOULD_BLOCK;
  return offloadd::TryJob(job, [&](Job& j) -> offloadd::Status {
    RETURN_IF_ERROR(j.memory().CheckHeld());
    RETURN_IF_ERROR(j.average().CheckNotShown());
    return j.stepper().Send(tensor, grad, static_cast<offloadd::DType>(dtype), stream);
  });
}

offload_status offload_private_try_await(offload_job* job, int64_t tensor) {
  return offloadd::TryJob(job, [&](Job& j) { return j.stepper().Await(tensor); });
}

offload_status offload_private_await(offload_job* job, int64_t tensor) {
  return CallJob(job, [&](Job& j) { return j.stepper().Await(tensor); });
}

offload_status offload_private_watch_abandoned(offload_job* job, const volatile int* flag) {
  return CallJob(job, [&](Job& j) {
    j.exchange().WatchAbandoned(flag);
    return offloadd::Status();
  });
}

offload_status offload_private_skip_scan(offload_job* job, int64_t tensor) {
  return CallJob(job, [&](Job& j) -> offloadd::Status {
    ASSIGN_OR_RETURN(const int64_t index, j.tensors().IndexOf(tensor));
    j.edits().SkipNextScan(index);
    return {};
  });
}

offload_status offload_private_begin_writes(offload_job* job) {
  return CallJob(job, [](Job& j) { return j.loader().BeginWrites(); });
}

offload_status offload_private_end_writes(offload_job* job, const offload_step_options* settings) {
  return CallJob(job, [&](Job& j) { return j.loader().EndWrites(offloadd::ParseStep(settings)); });
}

offload_status offload_private_expect_only_when_told(offload_job* job) {
  return offloadd::CallJob(job, [](offloadd::Job& j) {
    j.stepper().ExpectOnlyWhenTold();
    return offloadd::Status();
  });
}

offload_status offload_private_check_betas(int32_t optimizer, int32_t state_format,
                                           const offload_step_options* settings) {
  return offloadd::Translate(offloadd::Catching([&]() -> offloadd::Status {
    ASSIGN_OR_RETURN(const offloadd::StepOptions step, offloadd::ParseStep(settings));
    return offloadd::CheckBetas(step.prepare,
                                RuleOf(static_cast<offloadd::Algorithm>(optimizer),
                                       static_cast<offloadd::StateFormat>(state_format)));
  }));
}

offload_status offload_private_left_cleanly(offload_job* job, int32_t* cleanly) {
  return CallJob(job, [&](Job& j) {
    *cleanly = j.resumer().left_cleanly() ? 1 : 0;
    return offloadd::Status();
  });
}

offload_status offload_private_refuse_open(const offload_options* options, offload_status status,
                                           const char* why) {
  offload_job* never = nullptr;
  return offloadd::OpenJob(
      options, [&](Job&) { return RefusalOf(status, why); }, &never);
}

offload_status offload_private_refuse_step(offload_job* job, offload_status status, const char* why,
                                           int32_t data_ranks_know) {
  return CallJob(job, [&](Job& j) {
    return j.stepper().RefuseStep(RefusalOf(status, why), data_ranks_know != 0);
  });
}

offload_status offload_private_agree(offload_job* job, int32_t intent, int32_t spans_model,
                                     offload_status status, const char* why) {
  return CallJob(job, [&](Job& j) {
    return j.pipeline().AgreeOn(static_cast<offloadd::RankExchange::Intent>(intent),
                                spans_model != 0, RefusalOf(status, why));
  });
}
