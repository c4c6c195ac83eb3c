#include "client/transport/channel.h"

#include "base/endpoint.h"
#include "proto/limits.h"

namespace offloadd {

StatusOr<Channel> Channel::Create(const Address& address) {
  Channel result;
  auto credentials = grpc::InsecureChannelCredentials();
  if (address.socket.empty()) {
    const char* authority = getenv("OFFLOADD_TLS_CA");
    const char* token_file = getenv("OFFLOADD_TOKEN_FILE");
    ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Parse(address.tcp));
    if (authority != nullptr && *authority != '\0') {
      grpc::SslCredentialsOptions tls;
      ASSIGN_OR_RETURN(tls.pem_root_certs, ReadSmallFile(authority));
      credentials = grpc::SslCredentials(tls);
    } else if (!endpoint.loopback()) {
      return Invalid(
          "a daemon on another host needs TLS: set OFFLOADD_TLS_CA to the certificate "
          "that signed its own, and OFFLOADD_TOKEN_FILE");
    }
    if (token_file != nullptr && *token_file != '\0') {
      ASSIGN_OR_RETURN(result.token, ReadToken(token_file));
    }
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection for each shard.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);          // http_proxy is set for downloads.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);             // They would buffer what was sent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  const std::string target =
      address.socket.empty() ? "dns:///" + address.tcp : UnixTarget(address.socket);
  result.channel = grpc::CreateCustomChannel(target, credentials, arguments);
  return result;
}

}  // namespace offloadd
