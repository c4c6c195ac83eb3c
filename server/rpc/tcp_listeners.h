#ifndef SERVER_RPC_TCP_LISTENERS_H_
#define SERVER_RPC_TCP_LISTENERS_H_

#include <vector>

#include "base/endpoint.h"
#include "base/handles.h"

namespace offloadd {

// Listening sockets on one port, for each address of a host that can be bound.
struct TcpListeners {
  // As in gRPC, 0.0.0.0 and [::] both mean every address of both families.
  static StatusOr<TcpListeners> Open(const Endpoint& endpoint);

  std::vector<UniqueFd> sockets;
  int port = 0;
};

}  // namespace offloadd

#endif  // SERVER_RPC_TCP_LISTENERS_H_
