#include "client/transport/line.h"

#include <sys/stat.h>

#include <thread>

#include "proto/limits.h"
#include "proto/log.h"
#include "proto/text.h"

namespace offloadd {
namespace {

constexpr Seconds kStartPatience(30);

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

Status Line::Dial() {
  if (cancelled_) return absl::CancelledError("the job is closing");
  ASSIGN_OR_RETURN(auto connection,
                   (address_.socket.empty() ? DialRemote : DialLocal)(address_, timeout_));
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

StatusOr<std::unique_ptr<Line>> Line::Open(const Address& address, const wire::Open& open,
                                           Seconds timeout) {
  auto line = std::make_unique<Line>(address, open, timeout);
  const bool starts = address.on_demand && open.mode() != wire::MODE_BORROW;
  Status status = line->Dial();
  // More than one try, since an idle daemon may be leaving, or another rank's may be starting.
  for (const Clock::time_point start = Clock::now();
       absl::IsUnavailable(status) && (starts || IsRestarting(address)) &&
       Clock::now() - start < (starts ? kStartPatience : std::min(kStartPatience, timeout));
       status = line->Dial()) {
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
  if (open.mode() == wire::MODE_BORROW) return line;
  line->open_.set_mode(wire::MODE_RECONNECT);
  line->open_.set_epoch(line->greeting_.epoch());
  if (line->greeting_.has_standing()) {
    line->open_.set_job_id(line->greeting_.standing().open().job_id());
  }
  return line;
}

Status Line::Redial(const Status& cause) {
  connection_->Cancel();
  const std::string daemon = "the daemon at " + Printable(address_.ToString());
  if (absl::IsDeadlineExceeded(cause)) {
    return Error(absl::StatusCode::kDataLoss, "lost ", daemon, " (", cause.message(), ")");
  }
  const Seconds patience =
      greeting_.restarts() ? std::min(restart_patience_, timeout_) : Seconds(0);
  Status status = Dial();
  for (const Clock::time_point start = Clock::now();
       absl::IsUnavailable(status) && Clock::now() - start < patience; status = Dial()) {
    Pause(start);
  }
  if (status.ok() && open_.mode() != wire::MODE_BORROW) Log("reconnected to ", daemon);
  if (status.ok() || absl::IsFailedPrecondition(status)) return status;
  const bool may_be_kept =
      greeting_.restarts() && !absl::IsDataLoss(status) && !open_.name().empty();
  return Error(absl::StatusCode::kDataLoss, "lost ", daemon, " (", cause.message(), "; then ",
               status.message(),
               may_be_kept ? "). If it comes back with its jobs, a new trainer can resume this one"
                           : "), and with it this job's optimizer state");
}

Status Line::Converse(absl::FunctionRef<Status(Connection&)> talk) {
  for (const Clock::time_point start = Clock::now(); end_.ok();) {
    const Status status = talk(*connection_);
    if (status.ok()) return {};
    // A request that brings down every daemon is not made for ever.
    end_ = Redial(Clock::now() - start < timeout_ ? status
                                                  : absl::DeadlineExceededError(status.message()));
  }
  return end_;
}

Status Line::Call(const wire::Request& request, wire::Reply& reply, UniqueFd* fd) {
  RETURN_IF_ERROR(Converse([&](Connection& connection) -> Status {
    RETURN_IF_ERROR(connection.Send(request));
    return connection.Receive(reply, fd);
  }));
  return StatusOf(reply);
}

void Line::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  if (connection_) connection_->Cancel();
}

}  // namespace offloadd
