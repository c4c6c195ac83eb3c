#ifndef SERVER_RPC_SOCKET_SERVER_H_
#define SERVER_RPC_SOCKET_SERVER_H_

#include <atomic>
#include <list>
#include <optional>

#include "base/fixed_threads.h"
#include "base/socket.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/session.h"

namespace offloadd {

// Serves sessions on the descriptor socket, a thread for each, until destroyed. A save needs a new
// connection, so when the process runs short, those that have sent no request give way to it.
// A connection's failure ends only that connection. `registry` outlives the server.
class SocketServer {
 public:
  // For sessions of jobs that exist, when no thread can be started.
  static constexpr int kReservedThreads = 8;

  SocketServer(UniqueFd listener, Registry& registry);
  ~SocketServer();

 private:
  // A connection is silent until its first request has arrived.
  enum class Stage { kSilent, kServing, kDropped, kOver };
  struct Connection {
    explicit Connection(UniqueFd fd) : socket(std::move(fd)) {}
    MessageSocket socket;
    const Clock::time_point accepted = Clock::now();
    std::atomic<Stage> stage = Stage::kSilent;
    Status shortage;  // Why it is on a reserved thread.
    std::jthread thread;
  };

  void Take(UniqueFd fd);
  Status StartThread(Connection& connection);
  void DropSilent(bool wait);
  void Run(Connection& connection);
  void Serve(Connection& connection);

  Registry& registry_;
  std::list<Connection> connections_;  // The accepting thread's.
  FixedThreads reserved_threads_{kReservedThreads};
  std::optional<Acceptor> acceptor_;
};

}  // namespace offloadd

#endif  // SERVER_RPC_SOCKET_SERVER_H_
