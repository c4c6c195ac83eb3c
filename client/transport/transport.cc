#include "client/transport/transport.h"

namespace offloadd {

StatusOr<std::unique_ptr<Transport>> Connect(const Address& address, const wire::Open& open,
                                             Device& device, WaitLimit wait_limit) {
  ASSIGN_OR_RETURN(auto session, ReconnectingSession::Open(address, open, wait_limit));
  return (address.socket.empty() ? NewRemoteTransport : NewLocalTransport)(std::move(session),
                                                                           device);
}

}  // namespace offloadd
