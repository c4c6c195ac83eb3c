#ifndef SERVER_RPC_GRPC_SERVER_H_
#define SERVER_RPC_GRPC_SERVER_H_

#include "server/rpc/session.h"
#include "server/runtime/daemon_options.h"

namespace offloadd {

// Serves inspection and remote sessions, on the socket and on TCP if asked, until destroyed.
// Thread-safe. `registry` outlives it. A Start that fails leaves nothing listening.
class GrpcServer {
 public:
  static Status Check(const DaemonOptions& options);
  static StatusOr<std::unique_ptr<GrpcServer>> Start(const DaemonOptions& options,
                                                     Registry& registry);
  virtual ~GrpcServer() = default;
  virtual int tcp_port() const = 0;
};

}  // namespace offloadd

#endif  // SERVER_RPC_GRPC_SERVER_H_
