#include "client/runtime/job_context.h"

#include <algorithm>
#include <thread>

namespace offloadd {
namespace {

constexpr Seconds kShutdownTimeout(10);
constexpr Seconds kBriefTimeout(0.1);

}  // namespace

JobContext::JobContext(std::unique_ptr<Device> device, std::unique_ptr<Collective> data,
                       std::unique_ptr<Collective> model, WaitLimit wait_limit)
    : device_(std::move(device)),
      data_(std::move(data)),
      model_(std::move(model)),
      wait_limit_(wait_limit) {}

Status JobContext::Start() {
  trace_.Open(data_->rank(), model_->rank());
  ASSIGN_OR_RETURN(work_stream_, device_->NewStream());
  ASSIGN_OR_RETURN(copy_stream_, device_->NewStream());
  for (Buffer& buffer : buffers_) {
    ASSIGN_OR_RETURN(buffer.handoff, device_->NewEvent());
    ASSIGN_OR_RETURN(buffer.done, device_->NewEvent());
  }
  ASSIGN_OR_RETURN(event_, device_->NewEvent());
  return {};
}

bool JobContext::Shutdown() {
  if (transport_) transport_->session().Cancel();
  worker_.Stop();
  if (!event_) return true;
  const Clock::time_point start = Clock::now();
  const auto in_time = [&] {
    return Clock::now() - start < kShutdownTimeout ? Status() : absl::DeadlineExceededError("");
  };
  return std::ranges::none_of(std::array{work_stream(), copy_stream()}, [&](Stream stream) {
    // After a device error nothing more runs, so only a timeout counts as stuck.
    return device_->Record(event_.get(), stream).ok() &&
           absl::IsDeadlineExceeded(PollUntil(event_, "the work left at closing", in_time));
  });
}

void JobContext::AbortCollectives() {
  data_->Abort();
  model_->Abort();
}

Status JobContext::GrowBuffers(int64_t bytes_each) {
  bytes_each = RoundUp(bytes_each, 256);
  if (bytes_each <= buffer_bytes_) return {};
  // Not cleared: the padding between tensors goes through collectives, but nothing reads the
  // result.
  ASSIGN_OR_RETURN(memory_, device_->Allocate(bytes_each * kBuffers));
  buffer_bytes_ = bytes_each;
  for (int i = 0; i < kBuffers; ++i)
    buffers_[i].data = static_cast<char*>(memory_.get()) + i * bytes_each;
  return {};
}

StatusOr<int64_t> JobContext::FreeBuffers() {
  RETURN_IF_ERROR(AwaitWorker());
  for (Stream stream : {work_stream(), copy_stream()}) {
    RETURN_IF_ERROR(device_->Record(event_.get(), stream));
    RETURN_IF_ERROR(AwaitEvent(event_, "the last use of the buffers"));
  }
  memory_ = {};
  for (Buffer& buffer : buffers_) buffer.data = nullptr;
  return std::exchange(buffer_bytes_, 0);
}

Status JobContext::Order(Stream first, const Owned& event, Stream next, const char* what) {
  RETURN_IF_ERROR(device_->Record(event.get(), first));
  return device_->WaitOnStream(next, event.get(), what);
}

// A blocking wait could not be given a deadline, and spinning would take a core from the daemon.
// So would looking too often, since each look interrupts one of its threads.
Status JobContext::PollUntil(const Owned& event, const char* what,
                             absl::FunctionRef<Status()> check) {
  const Clock::time_point start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(const bool done, device_->IsDone(event.get(), what));
    if (done) return {};
    const double waited = SecondsSince(start);
    if (waited < 50e-6) continue;
    RETURN_IF_ERROR(check());
    std::this_thread::sleep_for(Seconds(std::min(waited / 8, 1e-3)));
  }
}

Status JobContext::CheckCancelled() const {
  return wait_limit_.cancelled() ? absl::AbortedError("the job was cancelled") : Status();
}

StatusOr<bool> JobContext::RunBriefly(absl::FunctionRef<Status()> call) {
  brief_ = true;
  stopped_ = false;
  const Status status = call();
  brief_ = false;
  if (stopped_) return false;
  RETURN_IF_ERROR(status);
  return true;
}

Status JobContext::MayBlock() {
  stopped_ = brief_;
  return brief_ ? absl::UnavailableError("this would block") : Status();
}

Status JobContext::CheckPeers(Clock::time_point start, const char* what) {
  RETURN_IF_ERROR(data_->Poll());
  RETURN_IF_ERROR(model_->Poll());
  RETURN_IF_ERROR(CheckCancelled());
  if (Clock::now() - start > kBriefTimeout) RETURN_IF_ERROR(MayBlock());
  if (Clock::now() - start < wait_limit_.timeout) return {};
  return Error(absl::StatusCode::kAborted, "rank ", data_->rank(), " waited ",
               wait_limit_.timeout.count(), " s for ", what,
               ": another rank, the device or the daemon is dead or stuck");
}

Status JobContext::AwaitEvent(const Owned& event, const char* what) {
  const Clock::time_point start = Clock::now();
  return PollUntil(event, what, [&] { return CheckPeers(start, what); });
}

Status JobContext::WorkerAwaitEvent(const Owned& event, const char* what) {
  return PollUntil(event, what, [&] {
    return worker_.stopping() ? absl::CancelledError("the job is closing") : Status();
  });
}

Status JobContext::AwaitTask(BackgroundWorker::TaskId task) {
  const Clock::time_point start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(const bool over, worker_.IsOver(task, Seconds(0.02)));
    if (over) return {};
    RETURN_IF_ERROR(CheckPeers(start, "a bucket"));
  }
}

Status JobContext::CopyAndAwait(void* to, const void* from, int64_t bytes, Stream stream) {
  // A copy with pageable memory blocks until the stream is idle, with no deadline.
  RETURN_IF_ERROR(device_->Record(event_.get(), stream));
  RETURN_IF_ERROR(AwaitEvent(event_, "queued device work"));
  RETURN_IF_ERROR(device_->Copy(to, from, bytes, stream));
  RETURN_IF_ERROR(device_->Record(event_.get(), stream));
  return AwaitEvent(event_, "a small copy");
}

Status JobContext::FollowCaller(Stream stream) {
  return Order(stream, event_, work_stream(), "the caller's use of the weights");
}

StatusOr<wire::Reply> JobContext::Call(const wire::Request& request) {
  RETURN_IF_ERROR(MayBlock());
  RETURN_IF_ERROR(CheckCancelled());
  RETURN_IF_ERROR(AwaitWorker());
  wire::Reply reply;
  RETURN_IF_ERROR(transport_->Call(request, reply));
  return reply;
}

}  // namespace offloadd
