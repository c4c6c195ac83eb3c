// Finding the daemon.
#ifndef CLIENT_TRANSPORT_ADDRESS_H_
#define CLIENT_TRANSPORT_ADDRESS_H_

#include <string>
#include <vector>

#include "base/status.h"

namespace offloadd {

struct Address {
  // Takes "unix:PATH", an absolute path or "HOST:PORT". If `text` is empty: OFFLOADD_ADDRESS, then
  // the system service's socket if it exists, then the on-demand daemon of this user and cgroup.
  static StatusOr<Address> Resolve(std::string text, std::string nvme_dir = "");

  std::string ToString() const { return socket.empty() ? tcp : "unix:" + socket; }

  std::string socket;  // One of these two is empty.
  std::string tcp;
  bool on_demand = false;
  std::vector<std::string> flags;  // For an on-demand daemon. Trainers that share one ask the same.
};

// The sockets of this user's on-demand daemons, in any cgroup.
std::vector<std::string> OnDemandSockets();

// Starts an on-demand daemon in a process session of its own. Losing the race to another is fine.
Status StartDaemon(const Address& address);

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_ADDRESS_H_
