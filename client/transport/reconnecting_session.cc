#include "client/transport/reconnecting_session.h"

#include <sys/stat.h>

#include <thread>

#include "base/log.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr Seconds kStartPatience(30);
constexpr size_t kRequestsAhead = 8;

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

Status ReconnectingSession::Dial() {
  if (cancelled_ || patience_.cancelled()) return absl::CancelledError("the job is closing");
  ASSIGN_OR_RETURN(auto connection,
                   (address_.socket.empty() ? DialRemote : DialLocal)(address_, patience_));
  {
    const std::lock_guard lock(mutex_);
    if (cancelled_) return absl::CancelledError("the job is closing");
    connection_ = std::move(connection);
  }
  wire::Request request;
  wire::Reply reply;
  *request.mutable_open() = open_;
  // A daemon that is full says so and hangs up, without reading.
  const Status sent = connection_->Send(request);
  const Status received = connection_->Receive(reply, &greeting_fd_);
  if (!received.ok()) return sent.ok() ? received : sent;
  RETURN_IF_ERROR(StatusOf(reply));
  greeting_ = std::move(reply);
  return {};
}

StatusOr<std::unique_ptr<ReconnectingSession>> ReconnectingSession::Open(const Address& address,
                                                                         const wire::Open& open,
                                                                         Patience patience) {
  auto session = std::make_unique<ReconnectingSession>(address, open, patience);
  const bool starts = address.on_demand && open.mode() != wire::MODE_BORROW;
  // A trainer that borrows its own shard has reached this daemon before.
  const bool is_known = address.socket.empty() && open.epoch() != 0;
  Status status = session->Dial();
  // More than one try, since an idle daemon may be leaving, or another rank's may be starting.
  for (const Clock::time_point start = Clock::now();
       absl::IsUnavailable(status) && (starts || is_known || IsRestarting(address)) &&
       Clock::now() - start <
           (starts ? kStartPatience : std::min(kStartPatience, patience.timeout));
       status = session->Dial()) {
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
  session->open_.set_epoch(session->greeting_.epoch());
  if (session->greeting_.has_progress()) {
    session->open_.set_job_id(session->greeting_.progress().open().job_id());
  }
  return session;
}

Status ReconnectingSession::Redial(const Status& cause) {
  connection_->Cancel();
  const std::string daemon = "the daemon at " + Printable(address_.ToString());
  if (absl::IsDeadlineExceeded(cause)) {
    return Error(absl::StatusCode::kDataLoss, "lost ", daemon, " (", cause.message(), ")");
  }
  const bool may_return = greeting_.restarts() || address_.socket.empty();
  const Seconds patience = may_return ? std::min(restart_patience_, patience_.timeout) : Seconds(0);
  const Clock::time_point start = Clock::now();
  Status status = Dial();
  for (; (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) &&
         Clock::now() - start < patience;
       status = Dial()) {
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

Status ReconnectingSession::Converse(absl::FunctionRef<Status(Connection&)> talk) {
  if (patience_.cancelled()) return absl::CancelledError("the job is closing");
  for (const Clock::time_point start = Clock::now(); end_.ok();) {
    const Status status = talk(*connection_);
    if (status.ok()) return {};
    // A request that brings down every daemon is not made for ever.
    end_ = Redial(Clock::now() - start < patience_.timeout
                      ? status
                      : absl::DeadlineExceededError(status.message()));
  }
  return end_;
}

Status ReconnectingSession::Call(const wire::Request& request, wire::Reply& reply, UniqueFd* fd) {
  RETURN_IF_ERROR(Converse([&](Connection& connection) -> Status {
    RETURN_IF_ERROR(connection.Send(request));
    return connection.Receive(reply, fd);
  }));
  return StatusOf(reply);
}

Status ReconnectingSession::CallAhead(std::span<const wire::Request> requests,
                                      absl::FunctionRef<Status(size_t, const wire::Reply&)> take) {
  Status refusal;
  RETURN_IF_ERROR(Converse([&](Connection& connection) -> Status {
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
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  if (connection_) connection_->Cancel();
}

}  // namespace offloadd
