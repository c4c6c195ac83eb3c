#ifndef SERVER_SOCKET_SERVER_H_
#define SERVER_SOCKET_SERVER_H_

#include <atomic>
#include <list>
#include <thread>

#include "proto/socket.h"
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

  void Accept();
  void Serve(MessageSocket& socket);

  UniqueFd listener_;
  Registry& registry_;
  std::list<Connection> connections_;  // The accepting thread's.
  std::atomic<bool> stopping_ = false;
  std::jthread acceptor_;
};

}  // namespace offloadd

#endif  // SERVER_SOCKET_SERVER_H_
