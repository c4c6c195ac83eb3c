#include "server/rpc/socket_server.h"

#include <poll.h>

#include "base/log.h"

namespace offloadd {
namespace {

// For a client to open its shard, to finish a message that it began, or to take a reply. Between
// messages an open job may idle for as long as its trainer lives.
constexpr Seconds kOpenTimeout(30);
constexpr Seconds kMessageTimeout(3600);

// The library sends its Open at once. This is how long that may take when others want the room.
constexpr Seconds kCrowdedOpenTimeout(0.5);
constexpr Seconds kReservedThreadTimeout(1);

void SendRefusal(MessageSocket& socket, const Status& why) {
  wire::Reply reply;
  reply.set_code(why.raw_code());
  reply.set_error(std::string(why.message()));
  socket.Send(reply, Seconds(0)).IgnoreError();
}

// A failure is the connection's, and ends it. `may_serve` is asked once a request has arrived.
StatusOr<Session::Outcome> ServeOne(MessageSocket& socket, Session& session, wire::Reply& reply,
                                    absl::FunctionRef<bool()> may_serve) {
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
  if (!may_serve()) return absl::CancelledError("the connection was dropped");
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
  connections_.remove_if([](const Connection& each) { return each.stage == Stage::kOver; });
  const auto is_full = [&] { return connections_.size() >= kMaxConnections; };
  if (is_full() || !CheckProcessLimitsFor(Claimant::kSilentConnection).ok()) {
    DropSilent(is_full() || !CheckDescriptorsFor(Claimant::kSession).ok());
  }
  if (!fd.valid()) return;
  if (is_full()) {
    MessageSocket socket(std::move(fd));
    return SendRefusal(socket, Error(absl::StatusCode::kResourceExhausted,
                                     "the daemon already has ", kMaxConnections, " connections"));
  }
  Connection& connection = connections_.emplace_back(std::move(fd));
  connection.stage = Stage::kServing;  // So that it is not dropped before it has a thread.
  if (StartThread(connection).ok()) return;
  DropSilent(true);
  const Status started = StartThread(connection);
  if (started.ok()) return;
  connection.shortage = started;
  connection.stage = Stage::kSilent;
  if (reserved_threads_.PostWhenIdle([this, &connection] { Run(connection); },
                                     kReservedThreadTimeout))
    return;
  SendRefusal(connection.socket, connection.shortage);
  connections_.pop_back();
}

Status SocketServer::StartThread(Connection& connection) {
  RETURN_IF_ERROR(CheckAddressSpaceFor(Claimant::kSession));
  try {
    connection.stage = Stage::kSilent;
    connection.thread = std::jthread([this, &connection] { Run(connection); });
  } catch (const std::exception&) {
    connection.stage = Stage::kServing;
    return NoThreads();
  }
  return {};
}

// Those that are too new are waited for, or else left.
void SocketServer::DropSilent(bool wait) {
  constexpr Seconds kPause(0.001);
  for (Connection& each : connections_) {
    const auto is_new = [&] { return Clock::now() - each.accepted < kCrowdedOpenTimeout; };
    while (wait && each.stage == Stage::kSilent && is_new()) std::this_thread::sleep_for(kPause);
    Stage silent = Stage::kSilent;
    if (!is_new() && each.stage.compare_exchange_strong(silent, Stage::kDropped)) {
      each.socket.Shutdown();
    }
  }
  connections_.remove_if([&](const Connection& each) {
    while (each.stage == Stage::kDropped) std::this_thread::sleep_for(kPause);  // It has no work.
    return each.stage == Stage::kOver;
  });
}

void SocketServer::Run(Connection& connection) {
  try {
    Serve(connection);
  } catch (const std::bad_alloc&) {
    Log("dropped a client: out of memory");
  }
  connection.socket.Shutdown();
  connection.stage = Stage::kOver;
}

void SocketServer::Serve(Connection& connection) {
  MessageSocket& socket = connection.socket;
  socket.WatchPeerProcess();
  Caller caller = Caller::Local(socket.peer().uid, socket.peer().pid);
  caller.takes_descriptors = true;
  caller.shortage = connection.shortage;
  Session session(registry_, std::move(caller));
  const auto may_serve = [&] {
    Stage before = Stage::kSilent;
    return connection.stage.compare_exchange_strong(before, Stage::kServing) ||
           before == Stage::kServing;
  };
  for (wire::Reply reply;;) {
    const auto outcome = ServeOne(socket, session, reply, may_serve);
    if (!outcome.ok()) return;
    if (outcome->reply && !socket.Send(reply, kMessageTimeout, outcome->fd.get()).ok()) return;
    if (outcome->last || !session.opened()) return;
  }
}

}  // namespace offloadd
