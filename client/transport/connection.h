// One connection to a daemon: on its descriptor socket, or a gRPC stream.
#ifndef CLIENT_TRANSPORT_CONNECTION_H_
#define CLIENT_TRANSPORT_CONNECTION_H_

#include <memory>

#include "base/handles.h"
#include "client/transport/address.h"
#include "client/transport/wait_limit.h"
#include "proto/checks.h"

namespace offloadd {

// One thread at a time, but for Cancel. A failure ends the connection: kUnavailable if the daemon
// has gone, kDeadlineExceeded if it was silent for the timeout, kCancelled if the caller gave up.
class Connection {
 public:
  virtual ~Connection() = default;
  virtual Status Send(const wire::Request& request) = 0;
  virtual Status Receive(wire::Reply& reply, UniqueFd* fd) = 0;
  virtual void Cancel() = 0;
};

StatusOr<std::unique_ptr<Connection>> ConnectLocal(const Address& address, WaitLimit wait_limit);
StatusOr<std::unique_ptr<Connection>> ConnectRemote(const Address& address, WaitLimit wait_limit);

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_CONNECTION_H_
