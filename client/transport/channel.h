// A gRPC channel to the daemon, for the remote transport and offloadctl.
#ifndef CLIENT_TRANSPORT_CHANNEL_H_
#define CLIENT_TRANSPORT_CHANNEL_H_

#include <grpcpp/grpcpp.h>

#include "client/transport/address.h"

namespace offloadd {

struct Channel {
  // Over TCP it reads OFFLOADD_TLS_CA and OFFLOADD_TOKEN_FILE. It connects at first use.
  static StatusOr<Channel> Create(const Address& address);

  void Authorize(grpc::ClientContext& context) const {
    if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
  }

  std::shared_ptr<grpc::Channel> channel;
  std::string token;
};

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_CHANNEL_H_
