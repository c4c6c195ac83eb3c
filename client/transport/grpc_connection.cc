#include <algorithm>
#include <optional>

#include "base/text.h"
#include "client/transport/channel.h"
#include "client/transport/connection.h"
#include "proto/session.grpc.pb.h"

namespace offloadd {
namespace {

constexpr Seconds kConnectTimeout(30);

// The stream is asynchronous only because that is how gRPC puts a deadline on one read or write.
class GrpcConnection final : public Connection {
 public:
  explicit GrpcConnection(WaitLimit wait_limit) : wait_limit_(wait_limit) {}

  ~GrpcConnection() override {
    context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  Status Start(const Channel& channel) {
    channel.Authorize(context_);
    stub_ = wire::Sessions::NewStub(channel.channel);
    stream_ = stub_->AsyncRun(&context_, &queue_, this);
    return Complete(std::min(wait_limit_.timeout, kConnectTimeout));
  }

  Status Send(const wire::Request& request) override {
    RETURN_IF_ERROR(cause_);
    stream_->Write(request, this);
    return Complete(wait_limit_.timeout);
  }

  Status Receive(wire::Reply& reply, UniqueFd* /*fd*/) override {
    RETURN_IF_ERROR(cause_);
    stream_->Read(&reply, this);
    return Complete(wait_limit_.timeout);
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  // Waits for the one operation in flight, and returns whether it succeeded. One that takes too
  // long is cancelled, and has no result.
  std::optional<bool> Await(Seconds timeout) {
    constexpr auto kPollInterval =
        std::chrono::duration_cast<std::chrono::microseconds>(WaitLimit::kPollInterval);
    void* tag = nullptr;
    bool ok = false;
    const Clock::time_point start = Clock::now();
    do {
      const auto event =
          queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kPollInterval);
      if (event == grpc::CompletionQueue::GOT_EVENT) return ok;
    } while (Clock::now() - start < timeout && !wait_limit_.cancelled());
    context_.TryCancel();
    queue_.Next(&tag, &ok);
    return std::nullopt;
  }

  // If the operation in flight fails, the stream is over.
  Status Complete(Seconds timeout) {
    const std::optional<bool> ok = Await(timeout);
    if (!ok && wait_limit_.cancelled()) {
      cause_ = absl::CancelledError("the wait was cancelled");
    } else if (!ok) {
      cause_ = Error(absl::StatusCode::kDeadlineExceeded, "no answer for ", timeout.count(), " s");
    } else if (!*ok) {
      grpc::Status end;
      stream_->Finish(&end, this);
      Await(Seconds(1));
      cause_ = absl::UnavailableError(end.ok() ? "it ended the session"
                                               : Printable(end.error_message()));
    }
    return cause_;
  }

  const WaitLimit wait_limit_;
  Status cause_;
  std::unique_ptr<wire::Sessions::Stub> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<wire::Request, wire::Reply>> stream_;
};

}  // namespace

StatusOr<std::unique_ptr<Connection>> ConnectRemote(const Address& address, WaitLimit wait_limit) {
  // A forked child inherits gRPC's state without its threads, and a call there hangs both
  // processes.
  static const pid_t first_user = getpid();
  if (first_user != getpid()) {
    return Invalid("a forked child cannot use a HOST:PORT address after its parent has: spawn it");
  }
  ASSIGN_OR_RETURN(const Channel channel, Channel::Create(address));
  auto connection = std::make_unique<GrpcConnection>(wait_limit);
  RETURN_IF_ERROR(connection->Start(channel));
  return connection;
}

}  // namespace offloadd
