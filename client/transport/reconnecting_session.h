// A session with a daemon, which goes on when the daemon is restarted or the connection breaks.
#ifndef CLIENT_TRANSPORT_RECONNECTING_SESSION_H_
#define CLIENT_TRANSPORT_RECONNECTING_SESSION_H_

#include <atomic>
#include <mutex>
#include <span>

#include "absl/functional/function_ref.h"
#include "client/transport/connection.h"

namespace offloadd {

// The daemon's refusal, if the reply is one.
Status StatusOf(const wire::Reply& reply);

// Copies the reply's data, which must have `bytes` bytes.
Status CopyData(const wire::Reply& reply, int64_t bytes, char* to);

// One thread at a time, but for Cancel. Once the session is beyond recovery, every call fails with
// kDataLoss or with the daemon's reason.
class ReconnectingSession {
 public:
  // kUnavailable if no daemon answers. Starts one if the address is on demand.
  static StatusOr<std::unique_ptr<ReconnectingSession>> Open(const Address& address,
                                                             const wire::Open& open,
                                                             Patience patience);
  ReconnectingSession(Address address, wire::Open open, Patience patience)
      : address_(std::move(address)), open_(std::move(open)), patience_(patience) {}

  const Address& address() const { return address_; }

  // The reply to the latest Open, and the descriptor that came with it, if it has not been taken.
  const wire::Reply& greeting() const { return greeting_; }
  UniqueFd TakeGreetingFd() { return std::move(greeting_fd_); }

  // Runs `talk`, and again from its start whenever the connection has had to be replaced. `talk`
  // returns only the connection's failures.
  Status Converse(absl::FunctionRef<Status(Connection&)> talk);

  // Returns the daemon's refusal as the status.
  Status Call(const wire::Request& request, wire::Reply& reply, UniqueFd* fd = nullptr);

  // The same for requests that change nothing, each of which is sent before the replies to the few
  // before it have come. `take` gets the replies in order, and after a lost connection some again.
  Status CallAhead(std::span<const wire::Request> requests,
                   absl::FunctionRef<Status(size_t index, const wire::Reply& reply)> take);

  void set_restart_patience(Seconds patience) { restart_patience_ = patience; }

  // Ends the session, and any call on it.
  void Cancel();

 private:
  Status Dial();
  Status Redial(const Status& cause);

  const Address address_;
  wire::Open open_;
  const Patience patience_;
  // How long to wait for a daemon that systemd restarts, or for a network that has dropped out.
  Seconds restart_patience_{60};
  wire::Reply greeting_;
  UniqueFd greeting_fd_;
  wire::Reply ahead_reply_;  // It keeps its buffer between replies.
  Status end_;

  std::mutex mutex_;  // For changes to these two, and for other threads.
  std::unique_ptr<Connection> connection_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_RECONNECTING_SESSION_H_
