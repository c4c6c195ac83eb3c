#include "server/grpc_server.h"

#include <fcntl.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/server_posix.h>
#include <openssl/crypto.h>

#include <map>
#include <optional>

#include "proto/endpoint.h"
#include "proto/limits.h"
#include "proto/offloadd.grpc.pb.h"
#include "proto/socket.h"
#include "server/acceptor.h"
#include "server/inspection.h"

namespace offloadd {
namespace {

grpc::Status ToGrpc(const Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

using Identify = std::function<StatusOr<Caller>(const grpc::ServerContext&)>;

bool Shows(const grpc::ServerContext& context, const std::string& token) {
  const std::string expected = "Bearer " + token;
  const auto given = context.client_metadata().find("authorization");
  return !token.empty() && given != context.client_metadata().end() &&
         given->second.size() == expected.size() &&
         CRYPTO_memcmp(given->second.data(), expected.data(), expected.size()) == 0;
}

StatusOr<Identify> ByToken(const DaemonOptions& options) {
  const auto read = [](const std::string& path) { return path.empty() ? "" : ReadToken(path); };
  ASSIGN_OR_RETURN(const std::string token, read(options.token_file));
  ASSIGN_OR_RETURN(const std::string read_token, read(options.read_token_file));
  if (token.empty() && (!read_token.empty() || (options.socket_mode & 077) != 0)) {
    return Invalid("with --socket-mode or --read-token-file, --listen needs --token-file");
  }
  if (!token.empty() && token == read_token) return Invalid("the two tokens are the same");
  return [token, read_token](const grpc::ServerContext& context) -> StatusOr<Caller> {
    Caller caller = {.role = Caller::Role::kAnonymous, .label = Printable(context.peer())};
    if (Shows(context, token)) {
      caller.role = Caller::Role::kOperator;
    } else if (Shows(context, read_token)) {
      caller.role = Caller::Role::kViewer;
    } else if (!token.empty()) {
      return absl::UnauthenticatedError("the token is missing or wrong: set OFFLOADD_TOKEN_FILE");
    }
    return caller;
  };
}

class PublicService final : public v1::Offloadd::Service {
 public:
  PublicService(Registry& registry, Identify identify)
      : registry_(registry), identify_(std::move(identify)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    return As(*context, [&](const Caller& /*caller*/) {
      *response = offloadd::GetStatus(registry_);
      return Status();
    });
  }

  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    return As(*context, [&](const Caller& caller) {
      *response = offloadd::ListJobs(registry_, caller);
      return Status();
    });
  }

  grpc::Status InspectJob(grpc::ServerContext* context, const v1::InspectJobRequest* request,
                          v1::InspectJobResponse* response) override {
    return As(*context, [&](const Caller& caller) {
      return offloadd::InspectJob(registry_, caller, *request, *response);
    });
  }

  grpc::Status DropJob(grpc::ServerContext* context, const v1::DropJobRequest* request,
                       v1::DropJobResponse* response) override {
    return As(*context, [&](const Caller& caller) -> Status {
      if (!caller.MayTrain())
        return absl::PermissionDeniedError("this token is only for inspection");
      ASSIGN_OR_RETURN(const int64_t shards,
                       registry_.Drop(request->id(), caller, request->force()));
      response->set_shards(shards);
      return {};
    });
  }

 private:
  grpc::Status As(const grpc::ServerContext& context,
                  absl::FunctionRef<Status(const Caller&)> answer) const {
    const auto caller = identify_(context);
    return ToGrpc(caller.ok() ? answer(*caller) : caller.status());
  }

  Registry& registry_;
  const Identify identify_;
};

// wire::Sessions, with its requests as bytes: the session decides whether it can afford to parse
// one.
class SessionService final : public grpc::Service {
 public:
  using Stream = grpc::ServerReaderWriter<wire::Reply, grpc::ByteBuffer>;

  SessionService(Registry& registry, Identify identify)
      : registry_(registry), identify_(std::move(identify)) {
    namespace internal = grpc::internal;
    AddMethod(new internal::RpcServiceMethod(
        "/offloadd.v1.session.Sessions/Run", internal::RpcMethod::BIDI_STREAMING,
        new internal::BidiStreamingHandler<SessionService, grpc::ByteBuffer, wire::Reply>(
            std::mem_fn(&SessionService::Run), this)));
  }

 private:
  grpc::Status Run(grpc::ServerContext* context, Stream* stream) {
    const auto caller = identify_(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    Session session(registry_, *caller);
    wire::Reply reply;
    for (grpc::ByteBuffer buffer; stream->Read(&buffer);) {
      const auto room = session.MakeRoom(static_cast<int64_t>(buffer.Length()));
      Session::Outcome outcome;
      grpc::Slice bytes;
      if (room.ok() &&
          (buffer.TrySingleSlice(&bytes).ok() || buffer.DumpToSingleSlice(&bytes).ok())) {
        outcome =
            session.Handle({reinterpret_cast<const char*>(bytes.begin()), bytes.size()}, reply);
      } else {
        session.Refuse(room.ok() ? Invalid("a request could not be read") : room.status(), reply);
      }
      if ((outcome.reply && !stream->Write(reply)) || outcome.last || !session.opened()) break;
    }
    return grpc::Status::OK;
  }

  Registry& registry_;
  const Identify identify_;
};

// One gRPC server, whose callers are all identified in one way.
class Front {
 public:
  Front(Registry& registry, const Identify& identify)
      : public_(registry, identify), sessions_(registry, identify) {}

  ~Front() {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  bool Start(grpc::ServerBuilder& builder) {
    builder.RegisterService(&public_).RegisterService(&sessions_);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxConnections));
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 16);
    builder.AddChannelArgument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 3);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  void Serve(UniqueFd connection) {
    if (server_) grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

 private:
  PublicService public_;
  SessionService sessions_;
  std::unique_ptr<grpc::Server> server_;
};

StatusOr<std::shared_ptr<grpc::ServerCredentials>> TcpCredentials(const DaemonOptions& options) {
  ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Parse(options.listen));
  if (options.tls_cert_file.empty() != options.tls_key_file.empty()) {
    return Invalid("--tls-cert and --tls-key go together");
  }
  if (!endpoint.loopback() && (options.tls_cert_file.empty() || options.token_file.empty())) {
    return Invalid("listening beyond loopback needs --tls-cert, --tls-key and --token-file");
  }
  if (options.tls_cert_file.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  auto& pair = tls.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.private_key, ReadSmallFile(options.tls_key_file));
  ASSIGN_OR_RETURN(pair.cert_chain, ReadSmallFile(options.tls_cert_file));
  return grpc::SslServerCredentials(tls);
}

// gRPC does not tell a handler who is on a Unix socket. So connections are accepted here, and each
// goes to a server that is only for its user.
class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(Registry& registry) : registry_(registry) {}

  Status Listen(const DaemonOptions& options) {
    if (!options.listen.empty()) {
      ASSIGN_OR_RETURN(const auto credentials, TcpCredentials(options));
      ASSIGN_OR_RETURN(const Identify identify, ByToken(options));
      grpc::ServerBuilder builder;
      builder.AddListeningPort(options.listen, credentials, &port_);
      if (!tcp_.emplace(registry_, identify).Start(builder)) {
        return Error(
            absl::StatusCode::kUnavailable, "cannot listen on ", Quoted(options.listen),
            ": the address is in use, or the TLS files are not a PEM certificate and its key");
      }
    }
    ASSIGN_OR_RETURN(UniqueFd listener, ListenOn(options.socket, options.socket_mode));
    acceptor_.emplace(std::move(listener), [this](UniqueFd fd) { Take(std::move(fd)); });
    return {};
  }

  int tcp_port() const override { return port_; }

 private:
  struct User {
    std::optional<Front> front;
    std::vector<UniqueFd> connections;  // Copies, to see when they end.
  };

  void Take(UniqueFd fd) {
    size_t connections = 0;
    for (auto& [uid, user] : users_) {
      std::erase_if(user.connections, [](const UniqueFd& connection) {
        pollfd ended = {connection.get(), POLLRDHUP, 0};
        return poll(&ended, 1, 0) > 0;
      });
      connections += user.connections.size();
    }
    if (!fd.valid() || connections >= kMaxConnections) return;
    const uid_t uid = PeerOf(fd.get()).uid;
    if (users_.size() == kMaxUsers && !users_.contains(uid)) return;
    User& user = users_[uid];
    if (!user.front) {
      Caller caller = Caller::Local(uid, 0);
      caller.label = absl::StrCat("user ", uid);
      grpc::ServerBuilder builder;
      user.front.emplace(registry_, [caller](const auto&) { return caller; }).Start(builder);
    }
    user.connections.emplace_back(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0));
    user.front->Serve(std::move(fd));
  }

  static constexpr size_t kMaxUsers = 1024;

  Registry& registry_;
  int port_ = 0;
  std::optional<Front> tcp_;
  std::map<uid_t, User> users_;  // The accepting thread's.
  std::optional<Acceptor> acceptor_;
};

}  // namespace

StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const DaemonOptions& options,
                                                        Registry& registry) {
  auto server = std::make_unique<RunningServer>(registry);
  RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace offloadd
