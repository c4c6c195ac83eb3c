#include "server/socket_server.h"

#include <poll.h>

#include "proto/log.h"

namespace offloadd {
namespace {

// For a client to open its shard, to finish a message that it began, or to take a reply. Between
// messages an open job may idle for as long as its trainer lives.
constexpr Seconds kOpenTimeout(30);
constexpr Seconds kMessageTimeout(3600);

}  // namespace

SocketServer::SocketServer(UniqueFd listener, Registry& registry)
    : listener_(std::move(listener)), registry_(registry), acceptor_([this] { Accept(); }) {}

SocketServer::~SocketServer() {
  stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
  for (Connection& connection : connections_) connection.socket.Shutdown();
}

void SocketServer::Accept() {
  while (!stopping_) {
    pollfd listening = {listener_.get(), POLLIN, 0};
    poll(&listening, 1, 1000);
    connections_.remove_if([](const Connection& connection) { return connection.over.load(); });
    UniqueFd fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd.valid()) {
      if (errno == EMFILE || errno == ENFILE) poll(nullptr, 0, 100);
      continue;
    }
    // Twice the sessions, so that a client past that limit is told so.
    if (connections_.size() >= size_t{2} * kMaxSessions) continue;
    Connection& connection = connections_.emplace_back(std::move(fd));
    try {
      connection.thread = std::jthread([this, &connection] {
        try {
          Serve(connection.socket);
        } catch (const std::bad_alloc&) {
          Log("dropped a client: out of memory");
        }
        connection.socket.Shutdown();
        connection.over = true;
      });
    } catch (const std::system_error& error) {
      Log("dropped a client: ", error.what());
      connections_.pop_back();
    }
  }
}

void SocketServer::Serve(MessageSocket& socket) {
  socket.WatchPeerProcess();
  Session session(registry_, absl::StrCat("pid ", socket.peer().pid));
  wire::Request request;
  wire::Reply reply;
  if (!socket.Receive(request, kOpenTimeout).ok()) return;
  for (bool first = true;; first = false) {
    const Session::Outcome outcome = session.Handle(request, reply);
    if (outcome.reply && !socket.Send(reply, kMessageTimeout, outcome.fd).ok()) return;
    if (outcome.last || (first && reply.code() != 0)) return;
    if (!socket.AwaitMessage().ok() || !socket.Receive(request, kMessageTimeout).ok()) return;
  }
}

}  // namespace offloadd
