#include "server/rpc/grpc_server.h"

#include <fcntl.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_posix.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>
#include <openssl/crypto.h>
#include <openssl/pem.h>

#include <array>
#include <list>
#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "base/endpoint.h"
#include "base/log.h"
#include "base/socket.h"
#include "proto/limits.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/public_service.h"
#include "server/rpc/tcp_listeners.h"

namespace offloadd {
namespace {

struct Tokens {
  static StatusOr<Tokens> Read(const DaemonOptions& options) {
    const auto read = [](const std::string& path) { return path.empty() ? "" : ReadToken(path); };
    Tokens tokens;
    ASSIGN_OR_RETURN(tokens.full, read(options.token_file));
    ASSIGN_OR_RETURN(tokens.read_only, read(options.read_token_file));
    if (tokens.full.empty() && (!tokens.read_only.empty() || (options.socket_mode & 077) != 0)) {
      return Invalid("with --socket-mode or --read-token-file, --listen needs --token-file");
    }
    if (!tokens.full.empty() && tokens.full == tokens.read_only)
      return Invalid("the two tokens are the same");
    return tokens;
  }

  StatusOr<Caller::Role> RoleOf(
      const std::multimap<grpc::string_ref, grpc::string_ref>& metadata) const {
    const auto given = metadata.find("authorization");
    const auto shows = [&](const std::string& token) {
      const std::string expected = "Bearer " + token;
      return !token.empty() && given != metadata.end() && given->second.size() == expected.size() &&
             CRYPTO_memcmp(given->second.data(), expected.data(), expected.size()) == 0;
    };
    if (shows(full)) return Caller::Role::kOperator;
    if (shows(read_only)) return Caller::Role::kViewer;
    if (full.empty()) return Caller::Role::kAnonymous;
    return absl::UnauthenticatedError(
        "the token is missing or wrong: set OFFLOADD_TOKEN_FILE, or send the header "
        "'authorization: Bearer TOKEN'");
  }

  StatusOr<Caller> operator()(const grpc::ServerContext& context) const {
    ASSIGN_OR_RETURN(const Caller::Role role, RoleOf(context.client_metadata()));
    return Caller{.role = role, .label = Printable(context.peer())};
  }

  std::string full, read_only;
};

// Reflection checks no token itself, and each of its streams holds a thread.
class ReflectionTokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit ReflectionTokenCheck(Tokens tokens) : tokens_(std::move(tokens)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto path = metadata.find(":path");
    const bool gated = path != metadata.end() && path->second.starts_with("/grpc.reflection.");
    return ToGrpc(gated ? tokens_.RoleOf(metadata).status() : Status());
  }

 private:
  const Tokens tokens_;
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

// One gRPC server with all the services, whose callers are all identified in one way.
class ServiceSet {
 public:
  ServiceSet(Registry& registry, const Identify& identify)
      : public_(NewPublicService(registry, identify)),
        health_(NewHealthService(registry)),
        sessions_(registry, identify) {}

  ~ServiceSet() {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  bool Start(grpc::ServerBuilder& builder) {
    builder.RegisterService(public_.get())
        .RegisterService(health_.get())
        .RegisterService(&sessions_);
    builder.SetResourceQuota(quota_.SetMaxThreads(kMaxConnections));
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

  // gRPC receives a message whole before it looks at its size. Past `bytes` it ends streams.
  void LimitBuffers(int64_t bytes) { quota_.Resize(bytes); }

  void Serve(UniqueFd connection) {
    if (server_) grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

 private:
  const std::unique_ptr<grpc::Service> public_, health_;
  SessionService sessions_;
  grpc::ResourceQuota quota_;
  std::unique_ptr<grpc::Server> server_;
};

bool IsKeyOf(const std::string& key_pem, const std::string& certificate_pem) {
  const auto source = [](const std::string& pem) {
    return std::shared_ptr<BIO>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                BIO_free);
  };
  char no_password[] = "";  // Or OpenSSL would ask the terminal.
  const std::shared_ptr<X509> certificate(
      PEM_read_bio_X509(source(certificate_pem).get(), nullptr, nullptr, no_password), X509_free);
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(source(key_pem).get(), nullptr, nullptr, no_password), EVP_PKEY_free);
  return certificate && key && X509_check_private_key(certificate.get(), key.get()) == 1;
}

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
  if (!IsKeyOf(pair.private_key, pair.cert_chain)) {
    return Invalid(Quoted(options.tls_cert_file), " and ", Quoted(options.tls_key_file),
                   " are not a PEM certificate and its unencrypted key");
  }
  return grpc::SslServerCredentials(tls);
}

// gRPC does not tell a handler who is on a Unix socket. So connections are accepted here, and each
// goes to a server that is only for its user. Those over TCP are accepted here too: gRPC would let
// them take every descriptor, and then stop listening for good.
class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(Registry& registry) : registry_(registry) {}

  Status Listen(const DaemonOptions& options) {
    // gRPC ends the process if it cannot start, so it starts before there are jobs to lose.
    if (ServerOf(geteuid()) == nullptr) return NoThreads();
    if (!options.listen.empty()) RETURN_IF_ERROR(ListenOnTcp(options));
    LimitBuffers();
    ASSIGN_OR_RETURN(UniqueFd listener, ListenOn(options.socket, options.socket_mode));
    acceptors_.emplace_back(std::move(listener), [this](UniqueFd fd) {
      ServiceSet* server = Admit(fd, kUnix) ? ServerOf(PeerOf(fd.get()).uid) : nullptr;
      LimitBuffers();
      if (server != nullptr) return server->Serve(std::move(fd));
      shutdown(fd.get(), SHUT_RDWR);
    });
    return {};
  }

  int tcp_port() const override { return port_; }

 private:
  enum Family { kUnix, kTcp };

  Status ListenOnTcp(const DaemonOptions& options) {
    ASSIGN_OR_RETURN(const auto credentials, TcpCredentials(options));
    ASSIGN_OR_RETURN(const Tokens tokens, Tokens::Read(options));
    if (!options.tls_cert_file.empty()) {
      credentials->SetAuthMetadataProcessor(std::make_shared<ReflectionTokenCheck>(tokens));
    }
    ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Parse(options.listen));
    ASSIGN_OR_RETURN(TcpListeners listeners, TcpListeners::Open(endpoint));
    port_ = listeners.port;
    grpc::ServerBuilder builder;
    tcp_acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    if (!tcp_.emplace(registry_, tokens).Start(builder)) {
      return absl::UnavailableError("gRPC did not start on " + Quoted(options.listen));
    }
    for (UniqueFd& socket : listeners.sockets) {
      const int listener = socket.get();
      acceptors_.emplace_back(std::move(socket), [this, listener](UniqueFd fd) {
        if (!Admit(fd, kTcp)) return;
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
        connection.listener_fd = listener;
        connection.fd = fd.Release();
        tcp_acceptor_->HandleNewConnection(&connection);
      });
    }
    return {};
  }

  // Whether to serve `fd`, which may be invalid. If so it keeps a copy.
  bool Admit(const UniqueFd& fd, Family family) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    for (std::vector<UniqueFd>& copies : connections_) {
      std::erase_if(copies, [](const UniqueFd& connection) {
        pollfd ended = {connection.get(), POLLRDHUP, 0};
        return poll(&ended, 1, 0) > 0;
      });
    }
    if (!fd.valid()) return false;
    std::vector<UniqueFd>& connections = connections_[family];
    const Status room = connections.size() < kMaxConnections
                            ? CheckProcessLimitsFor(Claimant::kGrpcConnection)
                            : Invalid("the daemon already has ", kMaxConnections);
    if (room.ok()) {
      connections.emplace_back(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0));
    } else if (Clock::now() >= next_warning_) {
      next_warning_ = Clock::now() + std::chrono::minutes(1);
      Log("warning: gRPC connections are being closed: ", room.message());
    }
    return room.ok();
  }

  // To what no job has, and what jobs were promised for their requests.
  void LimitBuffers() {
    constexpr int64_t kLeast = 48 << 20, kMost = 4 * kMaxMessageBytes;
    const Budget& budget = registry_.resources().budget;
    const int64_t bytes = kLeast + budget.promised() + std::min(budget.Available().bytes, kMost);
    if (tcp_) tcp_->LimitBuffers(bytes);
    for (auto& [uid, server] : users_) server.LimitBuffers(bytes);
  }

  // Null if it cannot have one now.
  ServiceSet* ServerOf(uid_t uid) {
    if (const auto found = users_.find(uid); found != users_.end()) return &found->second;
    // It needs one, and gRPC ends the process if that cannot start.
    constexpr int kFreeThreads = 4;
    if (users_.size() == kMaxUsers || StartableThreads(kFreeThreads) < kFreeThreads) {
      return nullptr;
    }
    Caller caller = Caller::Local(uid, 0);
    caller.label = absl::StrCat("user ", uid);
    const Identify identify = [caller](const auto&) { return caller; };
    ServiceSet& server = users_.try_emplace(uid, registry_, identify).first->second;
    grpc::ServerBuilder builder;
    server.Start(builder);
    return &server;
  }

  static constexpr size_t kMaxUsers = 1024;

  Registry& registry_;
  int port_ = 0;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> tcp_acceptor_;
  std::optional<ServiceSet> tcp_;
  std::map<uid_t, ServiceSet> users_;  // Only the Unix socket's acceptor uses it.
  absl::Mutex mutex_;
  // For each family, copies of the descriptors, to see when they end.
  std::array<std::vector<UniqueFd>, 2> connections_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_warning_ ABSL_GUARDED_BY(mutex_);
  std::list<Acceptor> acceptors_;
};

}  // namespace

Status GrpcServer::Check(const DaemonOptions& options) {
  if (options.listen.empty()) return {};
  RETURN_IF_ERROR(TcpCredentials(options).status());
  return Tokens::Read(options).status();
}

StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const DaemonOptions& options,
                                                        Registry& registry) {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto server = std::make_unique<RunningServer>(registry);
  RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace offloadd
