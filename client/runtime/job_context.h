// What the parts of a job share: the device, the groups of ranks, the transport, two streams, the
// bucket buffers, the background worker, and waits that have a deadline.
#ifndef CLIENT_RUNTIME_JOB_CONTEXT_H_
#define CLIENT_RUNTIME_JOB_CONTEXT_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "absl/functional/function_ref.h"
#include "client/collective/collective.h"
#include "client/runtime/background_worker.h"
#include "client/runtime/trace.h"
#include "client/transport/transport.h"

namespace offloadd {

// It owns all of those. The trainer's threads use it one at a time. The worker's tasks may also use
// the device, the streams, the buffers that they were given, the trace, WorkerAwaitEvent and the
// transport, so the trainer reaches the daemon through Call, which waits for them first. After a
// failure that is not a refusal, only Shutdown may follow.
class JobContext {
 public:
  struct Buffer {
    char* data = nullptr;
    Owned handoff;  // An event that carries the bucket from one stream to the next.
    Owned done;     // An event for the last device work that uses the buffer or its window.
  };

  JobContext(std::unique_ptr<Device> device, std::unique_ptr<Collective> data,
             std::unique_ptr<Collective> model, WaitLimit wait_limit);

  // Creates the streams and events.
  Status Start();

  // Stops the worker, ends the session and waits briefly for the streams. If it returns false,
  // work is stuck on the device, and destroying the context would hang or free memory still in use.
  bool Shutdown();

  Device& device() const { return *device_; }
  Collective& data() const { return *data_; }
  Collective& model() const { return *model_; }
  bool is_first_rank() const { return data_->rank() == 0 && model_->rank() == 0; }
  Transport& transport() const { return *transport_; }
  bool connected() const { return transport_ != nullptr; }
  void set_transport(std::unique_ptr<Transport> transport) { transport_ = std::move(transport); }
  BackgroundWorker& worker() { return worker_; }
  Trace& trace() { return trace_; }
  Trace::Span TrainerSpan(const char* name, int64_t number = -1) {
    return {trace_, Trace::Lane::kTrainer, name, number};
  }
  Trace::Span WorkerSpan(const char* name, int64_t number) {
    return {trace_, Trace::Lane::kWorker, name, number};
  }
  const WaitLimit& wait_limit() const { return wait_limit_; }

  // kAborted once the caller has cancelled the job. Work that is long but never waits must ask.
  Status CheckCancelled() const;

  // Runs `call`, but stops it before anything that could hold this thread for long: a collective, a
  // request, or more than a moment of waiting. Returns whether it came to its end. `call` must be
  // written so that running it again goes on from where it was stopped.
  StatusOr<bool> RunBriefly(absl::FunctionRef<Status()> call);

  // Comes before each such thing. It fails only inside RunBriefly.
  Status MayBlock();

  Stream work_stream() const { return work_stream_.get(); }  // Collectives and kernels.
  Stream copy_stream() const { return copy_stream_.get(); }
  Buffer& buffer(int index) { return buffers_[index]; }

  // The memory of all buffers as one, for use while no bucket is on its way.
  std::span<char> all_buffers() {
    return {buffers_[0].data, static_cast<size_t>(buffer_bytes_ * kBuffers)};
  }

  // No buffer may be in use. A failure keeps the old ones.
  Status GrowBuffers(int64_t bytes_each);

  // Waits until no work uses the buffers, and frees them. Returns the bytes that each had.
  StatusOr<int64_t> FreeBuffers();

  // Makes later work on `next` wait for the work now on `first`.
  Status Order(Stream first, const Owned& event, Stream next, const char* what);

  // Ends the collectives, so that the device and the other ranks do not wait on them.
  void AbortCollectives();

  // For the trainer's threads. They watch the collectives, and give up with kAborted.
  Status AwaitEvent(const Owned& event, const char* what);
  Status AwaitTask(BackgroundWorker::TaskId task);
  Status AwaitWorker() { return AwaitTask(worker_.last_task()); }
  Status CopyAndAwait(void* to, const void* from, int64_t bytes, Stream stream);
  Status FollowCaller(Stream stream);
  StatusOr<wire::Reply> Call(const wire::Request& request);

  // For the worker, which must leave the communicators alone. It ends when the worker is stopped.
  Status WorkerAwaitEvent(const Owned& event, const char* what);

 private:
  Status PollUntil(const Owned& event, const char* what, absl::FunctionRef<Status()> check);
  Status CheckPeers(Clock::time_point start, const char* what);

  const std::unique_ptr<Device> device_;
  const std::unique_ptr<Collective> data_, model_;
  const WaitLimit wait_limit_;
  bool brief_ = false, stopped_ = false;  // Of RunBriefly.
  std::unique_ptr<Transport> transport_;
  Owned work_stream_, copy_stream_;
  Owned event_;  // The trainer's, for waits within one call.
  Owned memory_;
  int64_t buffer_bytes_ = 0;
  std::array<Buffer, kBuffers> buffers_;
  Trace trace_;
  BackgroundWorker worker_;
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_JOB_CONTEXT_H_
