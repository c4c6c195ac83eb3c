// What the entry points share: locking, the latch on fatal errors, and the one translation of
// errors.
#ifndef CLIENT_CAPI_JOB_HANDLE_H_
#define CLIENT_CAPI_JOB_HANDLE_H_

#include <unistd.h>

#include "client/job/job.h"

struct offload_job {
  const pid_t owner = getpid();
  std::mutex mutex;
  std::unique_ptr<offloadd::Job> job;
  offloadd::Status fatal;
  bool cancelled = false;             // The reason for `fatal`.
  std::vector<offload_group> groups;  // What offload_restored gave out.
};

namespace offloadd {

// Also sets this thread's last error.
offload_status Translate(const Status& status);
const char* LastError();

Status Catching(absl::FunctionRef<Status()> call);

// Runs `call` under the job's lock, unless the job has failed. A failure that is not a refusal is
// kept, and is the result of every later call.
offload_status CallJob(offload_job* handle, absl::FunctionRef<Status(Job&)> call);

// The same for a caller that holds the lock.
offload_status CallLockedJob(offload_job& handle, absl::FunctionRef<Status(Job&)> call);

// Makes a job and opens it with the tensors that `parse` returns.
offload_status OpenJob(const offload_options* options, absl::FunctionRef<Job::Tensors(Job&)> parse,
                       offload_job** job);

}  // namespace offloadd

#endif  // CLIENT_CAPI_JOB_HANDLE_H_
