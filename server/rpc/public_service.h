// proto/offloadd.proto and the health service, on gRPC.
#ifndef SERVER_RPC_PUBLIC_SERVICE_H_
#define SERVER_RPC_PUBLIC_SERVICE_H_

#include <grpcpp/grpcpp.h>

#include "server/shard/registry.h"

namespace offloadd {

using Identify = std::function<StatusOr<Caller>(const grpc::ServerContext&)>;

inline grpc::Status ToGrpc(const Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// Both services are thread-safe, and `registry` outlives them.
std::unique_ptr<grpc::Service> NewPublicService(Registry& registry, Identify identify);

// It asks for no token, since probes have none.
std::unique_ptr<grpc::Service> NewHealthService(const Registry& registry);

}  // namespace offloadd

#endif  // SERVER_RPC_PUBLIC_SERVICE_H_
