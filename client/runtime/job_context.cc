#include "client/runtime/job_context.h"

#include <algorithm>

namespace offloadd {
namespace {

constexpr Seconds kShutdownPatience(10);
constexpr Seconds kBriefPatience(0.1);

}  // namespace

Rig::Rig(std::unique_ptr<Device> device, std::unique_ptr<Collective> data,
         std::unique_ptr<Collective> model, Patience patience, bool presharded)
    : device_(std::move(device)),
      data_(std::move(data)),
      model_(std::move(model)),
      alone_(presharded ? NewOneRank() : nullptr),
      patience_(patience) {}

Status Rig::Start() {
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

bool Rig::Shutdown() {
  if (transport_) transport_->session().Cancel();
  courier_.Stop();
  if (!event_) return true;
  const Clock::time_point start = Clock::now();
  const auto patient = [&] {
    return Clock::now() - start < kShutdownPatience ? Status() : absl::DeadlineExceededError("");
  };
  return std::ranges::none_of(std::array{work_stream(), copy_stream()}, [&](Stream stream) {
    // After a device error nothing more runs, so only a timeout counts as stuck.
    return device_->Record(event_.get(), stream).ok() &&
           absl::IsDeadlineExceeded(PollUntil(event_, "the work left at closing", patient));
  });
}

Status Rig::GrowBuffers(int64_t bytes_each) {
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

Status Rig::Order(Stream first, const Owned& event, Stream next, const char* what) {
  RETURN_IF_ERROR(device_->Record(event.get(), first));
  return device_->WaitOnStream(next, event.get(), what);
}

// A blocking wait could not be given a deadline, and spinning would take a core from the daemon.
Status Rig::PollUntil(const Owned& event, const char* what, absl::FunctionRef<Status()> check) {
  const Clock::time_point start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(const bool done, device_->IsDone(event.get(), what));
    if (done) return {};
    const double waited = SecondsSince(start);
    if (waited < 50e-6) continue;
    RETURN_IF_ERROR(check());
    std::this_thread::sleep_for(Seconds(std::min(waited / 32, 1e-3)));
  }
}

Status Rig::CheckCancelled() const {
  return patience_.cancelled() ? absl::AbortedError("the job was cancelled") : Status();
}

StatusOr<bool> Rig::RunBriefly(absl::FunctionRef<Status()> call) {
  brief_ = true;
  stopped_ = false;
  const Status status = call();
  brief_ = false;
  if (stopped_) return false;
  RETURN_IF_ERROR(status);
  return true;
}

Status Rig::MayBlock() {
  stopped_ = brief_;
  return brief_ ? absl::UnavailableError("this would block") : Status();
}

Status Rig::CheckPeers(Clock::time_point start, const char* what) {
  RETURN_IF_ERROR(data_->Poll());
  RETURN_IF_ERROR(model_->Poll());
  RETURN_IF_ERROR(CheckCancelled());
  if (Clock::now() - start > kBriefPatience) RETURN_IF_ERROR(MayBlock());
  if (Clock::now() - start < patience_.timeout) return {};
  return Error(absl::StatusCode::kAborted, "rank ", data_->rank(), " waited ",
               patience_.timeout.count(), " s for ", what,
               ": another rank, the device or the daemon is dead or stuck");
}

Status Rig::AwaitEvent(const Owned& event, const char* what) {
  const Clock::time_point start = Clock::now();
  return PollUntil(event, what, [&] { return CheckPeers(start, what); });
}

Status Rig::CourierAwaitEvent(const Owned& event, const char* what) {
  return PollUntil(event, what, [&] {
    return courier_.stopping() ? absl::CancelledError("the job is closing") : Status();
  });
}

Status Rig::AwaitTicket(Courier::Ticket ticket) {
  const Clock::time_point start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(const bool over, courier_.IsOver(ticket, Seconds(0.02)));
    if (over) return {};
    RETURN_IF_ERROR(CheckPeers(start, "a bucket"));
  }
}

Status Rig::CopyAndAwait(void* to, const void* from, int64_t bytes, Stream stream) {
  // A copy with pageable memory blocks until the stream is idle, with no deadline.
  RETURN_IF_ERROR(device_->Record(event_.get(), stream));
  RETURN_IF_ERROR(AwaitEvent(event_, "queued device work"));
  RETURN_IF_ERROR(device_->Copy(to, from, bytes, stream));
  RETURN_IF_ERROR(device_->Record(event_.get(), stream));
  return AwaitEvent(event_, "a small copy");
}

Status Rig::FollowCaller(Stream stream) {
  return Order(stream, event_, work_stream(), "the caller's use of the weights");
}

StatusOr<wire::Reply> Rig::Call(const wire::Request& request) {
  RETURN_IF_ERROR(MayBlock());
  RETURN_IF_ERROR(CheckCancelled());
  RETURN_IF_ERROR(AwaitCourier());
  wire::Reply reply;
  RETURN_IF_ERROR(transport_->Call(request, reply));
  return reply;
}

}  // namespace offloadd
