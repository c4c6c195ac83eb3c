// Where a bucket lies while tensors are packed into it or unpacked from it.
#ifndef CLIENT_PIPELINE_STAGING_H_
#define CLIENT_PIPELINE_STAGING_H_

#include <memory>

#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"

namespace offloadd {

// It is chosen when the job is made, borrows the context, and has no state. So any thread may use
// it for a `buffer` (below kBuffers) that it holds. A failure is the device's or the worker's.
class Staging {
 public:
  virtual ~Staging() = default;

  virtual char* StartOf(const Bucket& bucket, int buffer) const = 0;

  // Whether a bucket is packed in its window, so that it cannot be sent to another.
  virtual bool PacksInWindows() const = 0;

  // Returns when a bucket that was last delivered by that task may be packed again.
  virtual Status AwaitPackable(BackgroundWorker::TaskId delivery) const = 0;

  // These queue, on the copy stream, what it takes to make a run of the transport's window and of
  // the bucket equal.
  virtual Status CopyToWindow(const Run& run, int buffer, char* window) const = 0;
  virtual Status CopyFromWindow(const Run& run, int buffer, const char* window) const = 0;
};

// In the device's bucket buffers.
std::unique_ptr<Staging> NewBufferStaging(JobContext& context);

// In the transport's windows, which saves a copy. The device must be the host, and a bucket must
// have one slice.
std::unique_ptr<Staging> NewWindowStaging(JobContext& context);

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_STAGING_H_
