// What the entry points share: locking, the latch on fatal errors, and the one translation of
// errors.
#ifndef CLIENT_CAPI_JOB_HANDLE_H_
#define CLIENT_CAPI_JOB_HANDLE_H_

#include <unistd.h>

#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "client/job/job.h"

// Owns a job, and lets one call at a time at it. In a forked child the lock may be held by a thread
// that is not there, so every entry point looks at `owner` first, and the child touches nothing
// else.
struct offload_job {
  const pid_t owner = getpid();
  absl::Mutex mutex;
  std::unique_ptr<offloadd::Job> job ABSL_GUARDED_BY(mutex);
  offloadd::Status fatal ABSL_GUARDED_BY(mutex);
  bool cancelled ABSL_GUARDED_BY(mutex) = false;             // The reason for `fatal`.
  std::vector<offload_group> groups ABSL_GUARDED_BY(mutex);  // What offload_restored gave out.
};

namespace offloadd {

// Also sets this thread's last error.
offload_status Translate(const Status& status);
const char* LastError();

Status Catching(absl::FunctionRef<Status()> call);

// Runs `call` under the job's lock, unless the job has failed. A failure that is not a refusal is
// kept, and is the result of every later call.
offload_status CallJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call);

// The same, but it also refuses a job whose device memory is released.
offload_status CallHeldJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call);

// The same, but it also refuses while the model has its averaged weights.
offload_status CallTrainingJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call);

// CallJob for a caller that holds the lock.
offload_status CallLockedJob(offload_job& handle, absl::FunctionRef<Status(Job&)> call)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(handle.mutex);

// Makes a job and opens it with the tensors that `parse` returns.
offload_status OpenJob(const offload_options* options, absl::FunctionRef<GivenTensors(Job&)> parse,
                       offload_job** job);

// Waits for the weights, and frees the handle and its job. One that has failed ends as kBroken.
offload_status CloseJob(offload_job* handle, Job::Ending ending);

}  // namespace offloadd

#endif  // CLIENT_CAPI_JOB_HANDLE_H_
