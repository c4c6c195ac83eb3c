#include "server/grpc_server.h"

#include <grpcpp/grpcpp.h>
#include <openssl/crypto.h>
#include <sys/stat.h>

#include "proto/endpoint.h"
#include "proto/limits.h"
#include "proto/offloadd.grpc.pb.h"
#include "proto/session.grpc.pb.h"
#include "server/inspection.h"

namespace offloadd {
namespace {

grpc::Status ToGrpc(const Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// The socket's file mode guards it. TCP callers show the token, if there is one.
struct Gate {
  Status Check(const grpc::ServerContext& context) const {
    if (token.empty() || context.peer().starts_with("unix:")) return {};
    const std::string expected = "Bearer " + token;
    const auto given = context.client_metadata().find("authorization");
    if (given != context.client_metadata().end() && given->second.size() == expected.size() &&
        CRYPTO_memcmp(given->second.data(), expected.data(), expected.size()) == 0) {
      return {};
    }
    return absl::UnauthenticatedError("the token is missing or wrong: set OFFLOADD_TOKEN_FILE");
  }
  std::string token;
};

class InspectionService final : public v1::Offloadd::Service {
 public:
  InspectionService(const Registry& registry, const Gate& gate)
      : registry_(registry), gate_(gate) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    const Status allowed = gate_.Check(*context);
    if (allowed.ok()) *response = offloadd::GetStatus(registry_);
    return ToGrpc(allowed);
  }

  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    const Status allowed = gate_.Check(*context);
    if (allowed.ok()) *response = offloadd::ListJobs(registry_);
    return ToGrpc(allowed);
  }

  grpc::Status InspectJob(grpc::ServerContext* context, const v1::InspectJobRequest* request,
                          v1::InspectJobResponse* response) override {
    const Status allowed = gate_.Check(*context);
    return ToGrpc(allowed.ok() ? offloadd::InspectJob(registry_, *request, *response) : allowed);
  }

 private:
  const Registry& registry_;
  const Gate& gate_;
};

class SessionService final : public wire::Sessions::Service {
 public:
  SessionService(Registry& registry, const Gate& gate) : registry_(registry), gate_(gate) {}

  grpc::Status Run(grpc::ServerContext* context,
                   grpc::ServerReaderWriter<wire::Reply, wire::Request>* stream) override {
    if (const Status allowed = gate_.Check(*context); !allowed.ok()) return ToGrpc(allowed);
    Session session(registry_, Printable(context->peer()));
    wire::Request request;
    wire::Reply reply;
    while (stream->Read(&request)) {
      const Session::Outcome outcome = session.Handle(request, reply);
      if ((outcome.reply && !stream->Write(reply)) || outcome.last) break;
    }
    return grpc::Status::OK;
  }

 private:
  Registry& registry_;
  const Gate& gate_;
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

class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(Registry& registry)
      : inspection_(registry, gate_), sessions_(registry, gate_) {}

  ~RunningServer() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  Status Listen(const DaemonOptions& options) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(UnixTarget(options.socket), grpc::InsecureServerCredentials());
    if (!options.listen.empty()) {
      ASSIGN_OR_RETURN(const auto credentials, TcpCredentials(options));
      builder.AddListeningPort(options.listen, credentials, &port_);
    }
    if (!options.token_file.empty()) {
      ASSIGN_OR_RETURN(gate_.token, ReadToken(options.token_file));
    }
    builder.RegisterService(&inspection_).RegisterService(&sessions_);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxSessions + 64));
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 3);
    server_ = builder.BuildAndStart();
    if (!server_) {
      return Error(
          absl::StatusCode::kUnavailable, "cannot listen on ",
          Quoted(options.listen.empty() ? options.socket : options.listen),
          ": the address is in use, or the TLS files are not a PEM certificate and its key");
    }
    if (chmod(options.socket.c_str(), 0600) != 0) return SystemError(errno, Quoted(options.socket));
    return {};
  }

  int tcp_port() const override { return port_; }

 private:
  Gate gate_;
  InspectionService inspection_;
  SessionService sessions_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const DaemonOptions& options,
                                                        Registry& registry) {
  auto server = std::make_unique<RunningServer>(registry);
  RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace offloadd
