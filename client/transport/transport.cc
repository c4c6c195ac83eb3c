#include "client/transport/transport.h"

namespace offloadd {

StatusOr<std::unique_ptr<Transport>> Connect(const Address& address, const wire::Open& open,
                                             Device& device, Seconds timeout) {
  ASSIGN_OR_RETURN(auto line, Line::Open(address, open, timeout));
  return (address.socket.empty() ? NewRemoteTransport : NewLocalTransport)(std::move(line), device);
}

}  // namespace offloadd
