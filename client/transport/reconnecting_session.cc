#include "client/transport/reconnecting_session.h"

#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr Seconds kStartTimeout(30);
constexpr size_t kRequestsAhead = 8;

Status Closing() { return absl::CancelledError("the job is closing"); }

void Pause(Clock::time_point start) {
  std::this_thread::sleep_for(Seconds(std::clamp(SecondsSince(start) / 8, 0.002, 0.2)));
}

bool IsRestarting(const Address& address) {
  struct stat lock = {};
  const bool barred =
      access(DescriptorSocketPath(address.socket).c_str(), W_OK) != 0 && errno == EACCES;
  return !address.socket.empty() && !barred &&
         stat(LockFilePath(address.socket).c_str(), &lock) == 0 && lock.st_size > 0;
}

}  // namespace

Status StatusOf(const wire::Reply& reply) {
  return {static_cast<absl::StatusCode>(reply.code()), reply.error()};
}

Status CopyData(const wire::Reply& reply, int64_t bytes, char* to) {
  if (std::ssize(reply.data()) != bytes) {
    return absl::InternalError("the daemon sent a piece of the wrong size");
  }
  reply.data().copy(to, bytes);
  return {};
}

Connection& ReconnectingSession::connection() {
  const absl::MutexLock lock(&mutex_);
  return *connection_;
}

Status ReconnectingSession::CheckNotCancelled() {
  const absl::MutexLock lock(&mutex_);
  return cancelled_ || wait_limit_.cancelled() ? Closing() : Status();
}

Status ReconnectingSession::Connect() {
  RETURN_IF_ERROR(CheckNotCancelled());
  ASSIGN_OR_RETURN(auto fresh,
                   (address_.socket.empty() ? ConnectRemote : ConnectLocal)(address_, wait_limit_));
  {
    const absl::MutexLock lock(&mutex_);
    if (cancelled_) return Closing();
    connection_ = std::move(fresh);
  }
  wire::Request request;
  wire::Reply reply;
  *request.mutable_open() = open_;
  // A daemon that is full says so and hangs up, without reading.
  const Status sent = connection().Send(request);
  const Status received = connection().Receive(reply, &open_reply_fd_);
  if (!received.ok()) return sent.ok() ? received : sent;
  RETURN_IF_ERROR(StatusOf(reply));
  open_reply_ = std::move(reply);
  return {};
}

StatusOr<std::unique_ptr<ReconnectingSession>> ReconnectingSession::Open(const Address& address,
                                                                         const wire::Open& open,
                                                                         WaitLimit wait_limit) {
  auto session = std::make_unique<ReconnectingSession>(address, open, wait_limit);
  const bool starts = address.on_demand && open.mode() != wire::MODE_BORROW;
  // A trainer that borrows its own shard has reached this daemon before.
  const bool is_known = address.socket.empty() && open.epoch() != 0;
  Status status = session->Connect();
  // More than one try, since an idle daemon may be leaving, or another rank's may be starting.
  for (const Clock::time_point start = Clock::now();
       absl::IsUnavailable(status) && (starts || is_known || IsRestarting(address)) &&
       Clock::now() - start <
           (starts ? kStartTimeout : std::min(kStartTimeout, wait_limit.timeout));
       status = session->Connect()) {
    Pause(start);
    if (starts) RETURN_IF_ERROR(StartDaemon(address));
  }
  if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) {
    if (address.socket.empty()) {
      return Error(absl::StatusCode::kUnavailable, "no daemon took the job at ",
                   Printable(address.tcp), ": ", status.message());
    }
    return Error(absl::StatusCode::kUnavailable, "no daemon answers at ",
                 Printable(address.ToString()), " (", status.message(),
                 "): start one with offloadd --socket PATH");
  }
  RETURN_IF_ERROR(status);
  if (open.mode() == wire::MODE_BORROW) return session;
  session->open_.set_mode(wire::MODE_RECONNECT);
  session->open_.set_epoch(session->open_reply_.epoch());
  if (session->open_reply_.has_progress()) {
    session->open_.set_job_id(session->open_reply_.progress().open().job_id());
  }
  return session;
}

Status ReconnectingSession::Reconnect(const Status& cause) {
  connection().Cancel();
  const std::string daemon = "the daemon at " + Printable(address_.ToString());
  if (absl::IsDeadlineExceeded(cause)) {
    return Error(absl::StatusCode::kDataLoss, "lost ", daemon, " (", cause.message(), ")");
  }
  const bool may_return = open_reply_.restarts() || address_.socket.empty();
  const Seconds timeout = may_return ? std::min(restart_timeout_, wait_limit_.timeout) : Seconds(0);
  const Clock::time_point start = Clock::now();
  Status status = Connect();
  for (; (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) &&
         Clock::now() - start < timeout;
       status = Connect()) {
    Pause(start);
  }
  if (status.ok() && open_.mode() != wire::MODE_BORROW) Log("reconnected to ", daemon);
  if (status.ok() || absl::IsFailedPrecondition(status) || absl::IsCancelled(status)) return status;
  const bool may_be_kept = may_return && !absl::IsDataLoss(status) && !open_.name().empty();
  return Error(absl::StatusCode::kDataLoss, "lost ", daemon, " (", cause.message(), "; then ",
               status.message(),
               may_be_kept ? "). If it comes back with its jobs, a new trainer can resume this one"
                           : "), and with it this job's optimizer state");
}

Status ReconnectingSession::RunReconnecting(absl::FunctionRef<Status(Connection&)> calls) {
  if (wait_limit_.cancelled()) return Closing();
  for (const Clock::time_point start = Clock::now(); end_.ok();) {
    const Status status = calls(connection());
    if (status.ok()) return {};
    // A request that brings down every daemon is not made for ever.
    end_ = Reconnect(Clock::now() - start < wait_limit_.timeout
                         ? status
                         : absl::DeadlineExceededError(status.message()));
  }
  return end_;
}

Status ReconnectingSession::Call(const wire::Request& request, wire::Reply& reply, UniqueFd* fd) {
  RETURN_IF_ERROR(RunReconnecting([&](Connection& connection) -> Status {
    RETURN_IF_ERROR(connection.Send(request));
    return connection.Receive(reply, fd);
  }));
  return StatusOf(reply);
}

Status ReconnectingSession::CallAhead(std::span<const wire::Request> requests,
                                      absl::FunctionRef<Status(size_t, const wire::Reply&)> take) {
  Status refusal;
  RETURN_IF_ERROR(RunReconnecting([&](Connection& connection) -> Status {
    size_t sent = 0;
    for (size_t index = 0; index < requests.size(); ++index) {
      for (; sent < std::min(requests.size(), index + kRequestsAhead); ++sent) {
        RETURN_IF_ERROR(connection.Send(requests[sent]));
      }
      RETURN_IF_ERROR(connection.Receive(ahead_reply_, nullptr));
      refusal.Update(StatusOf(ahead_reply_));
      if (refusal.ok()) refusal = take(index, ahead_reply_);
    }
    return {};
  }));
  return refusal;
}

void ReconnectingSession::Cancel() {
  const absl::MutexLock lock(&mutex_);
  cancelled_ = true;
  if (connection_) connection_->Cancel();
}

}  // namespace offloadd
