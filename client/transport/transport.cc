#include "client/transport/transport.h"

namespace offloadd {

StatusOr<std::unique_ptr<Transport>> Connect(const Address& address, const wire::Open& open,
                                             Device& device, Patience patience) {
  ASSIGN_OR_RETURN(auto session, ReconnectingSession::Open(address, open, patience));
  return (address.socket.empty() ? NewRemoteTransport : NewLocalTransport)(std::move(session),
                                                                           device);
}

}  // namespace offloadd
