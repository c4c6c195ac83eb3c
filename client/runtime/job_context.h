// What the stages of the pipeline share: the four seams, two streams, the bucket buffers, and
// waits that have a deadline.
#ifndef CLIENT_RUNTIME_JOB_CONTEXT_H_
#define CLIENT_RUNTIME_JOB_CONTEXT_H_

#include <array>

#include "absl/functional/function_ref.h"
#include "client/collective/collective.h"
#include "client/runtime/background_worker.h"
#include "client/runtime/trace.h"
#include "client/transport/transport.h"

namespace offloadd {

class Rig {
 public:
  struct Buffer {
    char* data = nullptr;
    Owned handoff;  // An event that carries the bucket from one stream to the next.
    Owned done;     // An event for the last device work that uses the buffer or its window.
  };

  Rig(std::unique_ptr<Device> device, std::unique_ptr<Collective> data,
      std::unique_ptr<Collective> model, Patience patience, bool presharded);

  // Creates the streams and events.
  Status Start();

  // Stops the courier, ends the session and waits briefly for the streams. If it returns false,
  // work is stuck on the device, and destroying the rig would hang or free memory still in use.
  bool Shutdown();

  Device& device() const { return *device_; }
  Collective& data() const { return *data_; }
  Collective& model() const { return *model_; }
  Transport& transport() const { return *transport_; }
  bool connected() const { return transport_ != nullptr; }
  void set_transport(std::unique_ptr<Transport> transport) { transport_ = std::move(transport); }
  Courier& courier() { return courier_; }
  Trace& trace() { return trace_; }
  Trace::Span TrainerSpan(const char* name, int64_t number = -1) {
    return {trace_, Trace::Lane::kTrainer, name, number};
  }
  Trace::Span CourierSpan(const char* name, int64_t number) {
    return {trace_, Trace::Lane::kCourier, name, number};
  }
  const Patience& patience() const { return patience_; }

  // kAborted once the caller has cancelled the job. Work that is long but never waits must ask.
  Status CheckCancelled() const;

  // Runs `call`, but stops it before anything that could hold this thread for long: a collective, a
  // request, or more than a moment of waiting. Returns whether it came to its end. `call` must be
  // written so that running it again goes on from where it was stopped.
  StatusOr<bool> RunBriefly(absl::FunctionRef<Status()> call);

  // Comes before each such thing. It fails only inside RunBriefly.
  Status MayBlock();

  // The ranks that buckets are reduced over and gathered from.
  Collective& buckets() const { return alone_ ? *alone_ : *data_; }
  bool presharded() const { return alone_ != nullptr; }

  // Whether buckets go through collectives, so that all ranks must handle them in one order.
  bool lockstep() const { return buckets().size() > 1; }

  // Whether tensors go straight into and out of the transport's windows, which saves a copy.
  bool skips_buffers() const { return !lockstep() && device_->IsHost(); }

  Stream work_stream() const { return work_stream_.get(); }  // Collectives and kernels.
  Stream copy_stream() const { return copy_stream_.get(); }
  Buffer& buffer(int index) { return buffers_[index]; }

  // The memory of all buffers as one, for use while no bucket is on its way.
  std::span<char> all_buffers() {
    return {buffers_[0].data, static_cast<size_t>(buffer_bytes_ * kBuffers)};
  }

  // No buffer may be in use. A failure keeps the old ones.
  Status GrowBuffers(int64_t bytes_each);

  // Makes later work on `next` wait for the work now on `first`.
  Status Order(Stream first, const Owned& event, Stream next, const char* what);

  // For the trainer's threads. They watch the collectives, and give up with kAborted.
  Status AwaitEvent(const Owned& event, const char* what);
  Status AwaitTicket(Courier::Ticket ticket);
  Status AwaitCourier() { return AwaitTicket(courier_.last_ticket()); }
  Status CopyAndAwait(void* to, const void* from, int64_t bytes, Stream stream);
  Status FollowCaller(Stream stream);
  StatusOr<wire::Reply> Call(const wire::Request& request);

  // For the courier, which must leave the communicators alone. It ends when the courier is stopped.
  Status CourierAwaitEvent(const Owned& event, const char* what);

 private:
  Status PollUntil(const Owned& event, const char* what, absl::FunctionRef<Status()> check);
  Status CheckPeers(Clock::time_point start, const char* what);

  const std::unique_ptr<Device> device_;
  const std::unique_ptr<Collective> data_, model_, alone_;
  const Patience patience_;
  bool brief_ = false, stopped_ = false;  // Of RunBriefly.
  std::unique_ptr<Transport> transport_;
  Owned work_stream_, copy_stream_;
  Owned event_;  // The trainer's, for waits within one call.
  Owned memory_;
  int64_t buffer_bytes_ = 0;
  std::array<Buffer, kBuffers> buffers_;
  Trace trace_;
  Courier courier_;
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_JOB_CONTEXT_H_
