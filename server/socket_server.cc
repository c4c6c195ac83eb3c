#include "server/socket_server.h"

#include <poll.h>

#include "proto/log.h"

namespace offloadd {
namespace {

// For a client to open its shard, to finish a message that it began, or to take a reply. Between
// messages an open job may idle for as long as its trainer lives.
constexpr Seconds kOpenTimeout(30);
constexpr Seconds kMessageTimeout(3600);

// A failure is the connection's, and ends it.
StatusOr<Session::Outcome> ServeOne(MessageSocket& socket, Session& session, wire::Reply& reply) {
  const Seconds timeout = session.opened() ? kMessageTimeout : kOpenTimeout;
  if (session.opened()) RETURN_IF_ERROR(socket.AwaitMessage());
  const auto size = socket.ReceiveSize(timeout);
  if (absl::IsInvalidArgument(size.status())) {
    session.Refuse(size.status(), reply);
    return Session::Outcome{.last = true};
  }
  RETURN_IF_ERROR(size.status());
  const auto room = session.MakeRoom(*size);
  if (!room.ok()) {
    if (session.opened()) RETURN_IF_ERROR(socket.Skip(*size, timeout));
    session.Refuse(room.status(), reply);
    return Session::Outcome();
  }
  ASSIGN_OR_RETURN(const std::string_view request, socket.ReceiveBody(*size, timeout));
  Session::Outcome outcome = session.Handle(request, reply);
  socket.Trim();
  return outcome;
}

}  // namespace

SocketServer::SocketServer(UniqueFd listener, Registry& registry) : registry_(registry) {
  acceptor_.emplace(std::move(listener), [this](UniqueFd fd) { Take(std::move(fd)); });
}

SocketServer::~SocketServer() {
  acceptor_.reset();
  for (Connection& connection : connections_) connection.socket.Shutdown();
}

void SocketServer::Take(UniqueFd fd) {
  connections_.remove_if([](const Connection& connection) { return connection.over.load(); });
  if (!fd.valid()) return;
  if (connections_.size() >= kMaxConnections) {
    wire::Reply reply;
    reply.set_code(static_cast<int>(absl::StatusCode::kResourceExhausted));
    reply.set_error(absl::StrCat("the daemon already has ", kMaxConnections, " connections"));
    return MessageSocket(std::move(fd)).Send(reply, Seconds(0)).IgnoreError();
  }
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

void SocketServer::Serve(MessageSocket& socket) {
  socket.WatchPeerProcess();
  Caller caller = Caller::Local(socket.peer().uid, socket.peer().pid);
  caller.takes_descriptors = true;
  Session session(registry_, std::move(caller));
  for (wire::Reply reply;;) {
    const auto outcome = ServeOne(socket, session, reply);
    if (!outcome.ok()) return;
    if (outcome->reply && !socket.Send(reply, kMessageTimeout, outcome->fd.get()).ok()) return;
    if (outcome->last || !session.opened()) return;
  }
}

}  // namespace offloadd
