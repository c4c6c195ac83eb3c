#include "base/socket.h"
#include "client/transport/connection.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

class SocketConnection final : public Connection {
 public:
  SocketConnection(MessageSocket socket, Seconds timeout)
      : socket_(std::move(socket)), timeout_(timeout) {}
  ~SocketConnection() override { socket_.Shutdown(); }  // A forked child may hold it too.

  Status Send(const wire::Request& request) override { return socket_.Send(request, timeout_); }
  Status Receive(wire::Reply& reply, UniqueFd* fd) override {
    return socket_.Receive(reply, timeout_, fd);
  }
  void Cancel() override { socket_.Shutdown(); }

 private:
  MessageSocket socket_;
  const Seconds timeout_;
};

}  // namespace

StatusOr<std::unique_ptr<Connection>> ConnectLocal(const Address& address, WaitLimit wait_limit) {
  ASSIGN_OR_RETURN(MessageSocket socket,
                   MessageSocket::Connect(DescriptorSocketPath(address.socket)));
  socket.CancelWhen([wait_limit] { return wait_limit.cancelled(); }, WaitLimit::kPollInterval);
  return std::make_unique<SocketConnection>(std::move(socket), wait_limit.timeout);
}

}  // namespace offloadd
