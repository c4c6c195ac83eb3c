// The whole daemon, for main and for tests that want one in their own process.
#ifndef SERVER_DAEMON_H_
#define SERVER_DAEMON_H_

#include <memory>

#include "base/clock.h"
#include "base/status.h"
#include "server/runtime/daemon_options.h"

namespace offloadd {

// Serves from Start until it is destroyed, and then removes its files. Under a supervisor its jobs
// stay in the descriptor store. Thread-safe. A Start that fails leaves nothing running.
class Daemon {
 public:
  // Finds what is wrong with the options, and with the files that they name, without starting.
  static Status Check(const DaemonOptions& options);

  // kAlreadyExists if another daemon has the socket.
  static StatusOr<std::unique_ptr<Daemon>> Start(const DaemonOptions& options);
  virtual ~Daemon() = default;

  virtual int tcp_port() const = 0;

  virtual bool HasTrainers() const = 0;

  // See Registry::RetireIfIdle.
  virtual bool RetireIfIdle(Seconds first_timeout, Seconds timeout) = 0;
};

}  // namespace offloadd

#endif  // SERVER_DAEMON_H_
