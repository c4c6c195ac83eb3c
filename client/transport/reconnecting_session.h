// A session with a daemon, which goes on when the daemon is restarted or the connection breaks.
#ifndef CLIENT_TRANSPORT_RECONNECTING_SESSION_H_
#define CLIENT_TRANSPORT_RECONNECTING_SESSION_H_

#include <memory>
#include <span>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "client/transport/connection.h"

namespace offloadd {

// The daemon's refusal, if the reply is one.
Status StatusOf(const wire::Reply& reply);

// Copies the reply's data, which must have `bytes` bytes.
Status CopyData(const wire::Reply& reply, int64_t bytes, char* to);

// It owns its connection. One thread at a time, but for Cancel. Once the session is beyond
// recovery, every call fails with kDataLoss or with the daemon's reason.
class ReconnectingSession {
 public:
  // kUnavailable if no daemon answers. Starts one if the address is on demand.
  static StatusOr<std::unique_ptr<ReconnectingSession>> Open(const Address& address,
                                                             const wire::Open& open,
                                                             WaitLimit wait_limit);
  ReconnectingSession(Address address, wire::Open open, WaitLimit wait_limit)
      : address_(std::move(address)), open_(std::move(open)), wait_limit_(wait_limit) {}

  const Address& address() const { return address_; }

  // The reply to the latest Open, and the descriptor that came with it, if it has not been taken.
  const wire::Reply& open_reply() const { return open_reply_; }
  UniqueFd TakeOpenReplyFd() { return std::move(open_reply_fd_); }

  // Runs `calls`, and again from its start whenever the connection has had to be replaced. `calls`
  // returns only the connection's failures.
  Status RunReconnecting(absl::FunctionRef<Status(Connection&)> calls);

  // Returns the daemon's refusal as the status.
  Status Call(const wire::Request& request, wire::Reply& reply, UniqueFd* fd = nullptr);

  // The same for requests that change nothing, each of which is sent before the replies to the few
  // before it have come. `take` gets the replies in order, and after a lost connection some again.
  Status CallAhead(std::span<const wire::Request> requests,
                   absl::FunctionRef<Status(size_t index, const wire::Reply& reply)> take);

  void set_restart_timeout(Seconds timeout) { restart_timeout_ = timeout; }

  // Ends the session, and any call on it.
  void Cancel() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // Only Connect replaces it, so the thread that makes the calls may use it without the lock.
  Connection& connection() ABSL_LOCKS_EXCLUDED(mutex_);

  Status CheckNotCancelled() ABSL_LOCKS_EXCLUDED(mutex_);
  Status Connect() ABSL_LOCKS_EXCLUDED(mutex_);
  Status Reconnect(const Status& cause);

  const Address address_;
  wire::Open open_;
  const WaitLimit wait_limit_;
  // How long to wait for a daemon that systemd restarts, or for a network that has dropped out.
  Seconds restart_timeout_{60};
  wire::Reply open_reply_;
  UniqueFd open_reply_fd_;
  wire::Reply ahead_reply_;  // It keeps its buffer between replies.
  Status end_;

  absl::Mutex mutex_;
  std::unique_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_RECONNECTING_SESSION_H_
