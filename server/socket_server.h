#ifndef SERVER_SOCKET_SERVER_H_
#define SERVER_SOCKET_SERVER_H_

#include <atomic>
#include <list>
#include <optional>

#include "proto/socket.h"
#include "server/acceptor.h"
#include "server/session.h"

namespace offloadd {

// Serves sessions on the descriptor socket, a thread for each, until destroyed.
class SocketServer {
 public:
  SocketServer(UniqueFd listener, Registry& registry);
  ~SocketServer();

 private:
  struct Connection {
    explicit Connection(UniqueFd fd) : socket(std::move(fd)) {}
    MessageSocket socket;
    std::atomic<bool> over = false;
    std::jthread thread;
  };

  void Take(UniqueFd fd);
  void Serve(MessageSocket& socket);

  Registry& registry_;
  std::list<Connection> connections_;  // The accepting thread's.
  std::optional<Acceptor> acceptor_;
};

}  // namespace offloadd

#endif  // SERVER_SOCKET_SERVER_H_
