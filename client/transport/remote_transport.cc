#include <algorithm>

#include "client/transport/channel.h"
#include "client/transport/transport.h"
#include "proto/limits.h"
#include "proto/session.grpc.pb.h"
#include "proto/text.h"

namespace offloadd {
namespace {

constexpr int64_t kPiecesAhead = 8;  // Asked for before the first has come.
constexpr Seconds kConnectTimeout(30);

// The windows are a small ring of this process's memory, whose bytes travel in pieces. The stream
// is asynchronous only because that is how gRPC puts a deadline on one read or write.
class RemoteTransport final : public Transport {
 public:
  RemoteTransport(Address address, Device& device, Seconds timeout)
      : address_(std::move(address)), device_(device), timeout_(timeout) {}

  ~RemoteTransport() override {
    context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  Status Start(const Channel& channel, const wire::Open& open) {
    channel.Authorize(context_);
    stub_ = wire::Sessions::NewStub(channel.channel);
    stream_ = stub_->AsyncRun(&context_, &queue_, this);
    Status status = Complete(std::min(timeout_, kConnectTimeout));
    if (status.ok()) status = Open(open);
    if (cause_.ok()) return status;
    return Error(absl::StatusCode::kUnavailable, "no daemon took the job at ",
                 Printable(address_.tcp), ": ", cause_.message());
  }

  Status Call(const wire::Request& request, wire::Reply& reply) override {
    RETURN_IF_ERROR(Write(request));
    return Read(reply);
  }

  Status Add(const wire::Request& add, int64_t largest_slice_bytes) override {
    const int64_t bytes = WholePages(largest_slice_bytes);
    if (bytes > window_bytes_) {
      ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(-1, bytes * kBuffers));
      ring_.pinning = device_.Pin(mapping.data(), mapping.size());
      ring_.mapping = std::move(mapping);
      window_bytes_ = bytes;
    }
    return Call(add, reply_);
  }

  Status Retract() override { return SendRetract(); }

  char* Window(const SlotRange& /*slice*/, int buffer) override {
    return ring_.mapping.data() + buffer * window_bytes_;
  }

  Status Upload(const SlotRange& range, const char* window) override {
    wire::Put& put = *put_.mutable_put();
    put.set_extent(range.extent);
    for (int64_t at = 0; at < range.bytes; at += kMaxPieceBytes) {
      put.set_offset(range.offset + at);
      put.mutable_data()->assign(window + at, std::min(kMaxPieceBytes, range.bytes - at));
      RETURN_IF_ERROR(Write(put_));
    }
    return {};
  }

  Status Download(const SlotRange& range, char* window) override {
    wire::Request request;
    wire::Get& get = *request.mutable_get();
    get.set_extent(range.extent);
    int64_t asked = 0;
    for (int64_t at = 0; at < range.bytes; at += kMaxPieceBytes) {
      for (; asked < std::min(range.bytes, at + kPiecesAhead * kMaxPieceBytes);
           asked += kMaxPieceBytes) {
        get.set_offset(range.offset + asked);
        get.set_size(std::min(kMaxPieceBytes, range.bytes - asked));
        RETURN_IF_ERROR(Write(request));
      }
      RETURN_IF_ERROR(Read(reply_));
      if (std::ssize(reply_.data()) != std::min(kMaxPieceBytes, range.bytes - at)) {
        return absl::InternalError("the daemon sent a piece of the wrong size");
      }
      reply_.data().copy(window + at, reply_.data().size());
    }
    return {};
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  Status Write(const wire::Request& request) {
    if (!cause_.ok()) return Lost(address_, cause_);
    stream_->Write(request, this);
    return Complete(timeout_);
  }

  Status Read(wire::Reply& reply) {
    stream_->Read(&reply, this);
    RETURN_IF_ERROR(Complete(timeout_));
    return StatusOf(reply);
  }

  // Waits for the one operation in flight. If it fails, the stream is over.
  Status Complete(Seconds timeout) {
    void* tag = nullptr;
    bool ok = false;
    const auto deadline = std::chrono::system_clock::now() +
                          std::chrono::duration_cast<std::chrono::system_clock::duration>(timeout);
    if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) {
      context_.TryCancel();
      queue_.Next(&tag, &ok);
      cause_ = Error(absl::StatusCode::kUnavailable, "no answer for ", timeout.count(), " s");
    } else if (!ok) {
      grpc::Status end;
      stream_->Finish(&end, this);
      if (queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + std::chrono::seconds(1)) !=
          grpc::CompletionQueue::GOT_EVENT) {
        context_.TryCancel();
        queue_.Next(&tag, &ok);
      }
      cause_ = absl::UnavailableError(end.ok() ? "it ended the session"
                                               : Printable(end.error_message()));
    }
    return cause_.ok() ? Status() : Lost(address_, cause_);
  }

  const Address address_;
  Device& device_;
  const Seconds timeout_;
  PinnedMapping ring_;
  int64_t window_bytes_ = 0;
  wire::Request put_;  // These two keep their buffers between pieces.
  wire::Reply reply_;
  Status cause_;
  std::unique_ptr<wire::Sessions::Stub> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<wire::Request, wire::Reply>> stream_;
};

}  // namespace

StatusOr<std::unique_ptr<Transport>> ConnectRemote(const Address& address, const wire::Open& open,
                                                   Device& device, Seconds timeout) {
  // A forked child inherits gRPC's state without its threads, and a call there hangs both
  // processes.
  static const pid_t first_user = getpid();
  if (first_user != getpid()) {
    return Invalid("a forked child cannot use a HOST:PORT address after its parent has: spawn it");
  }
  ASSIGN_OR_RETURN(const Channel channel, Channel::Create(address));
  auto transport = std::make_unique<RemoteTransport>(address, device, timeout);
  RETURN_IF_ERROR(transport->Start(channel, open));
  return transport;
}

}  // namespace offloadd
