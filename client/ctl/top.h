#ifndef CLIENT_CTL_TOP_H_
#define CLIENT_CTL_TOP_H_

#include "client/ctl/command.h"
#include "client/ctl/daemon_group.h"
#include "client/ctl/output.h"

namespace offloadd {

// In a terminal it redraws until q or a signal, and returns nothing to print.
StatusOr<Output> Top(const DaemonGroup& daemons, const Command& command);

}  // namespace offloadd

#endif  // CLIENT_CTL_TOP_H_
