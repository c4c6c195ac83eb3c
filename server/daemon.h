// The whole daemon, for main and for tests that want one in their own process.
#ifndef SERVER_DAEMON_H_
#define SERVER_DAEMON_H_

#include <sys/types.h>

#include <memory>
#include <string>

#include "base/clock.h"
#include "base/status.h"

namespace offloadd {

struct DaemonOptions {
  std::string socket;
  std::string listen;   // HOST:PORT, or empty.
  std::string metrics;  // The same.
  std::string tls_cert_file, tls_key_file, token_file, read_token_file;
  std::string nvme_dir;
  std::string simd;  // Empty: the best that the CPU has.
  mode_t socket_mode = 0600;
  Seconds keep_jobs{3600};
  bool numa = true;          // Keep each shard on the node of its GPU.
  bool supervised = false;   // Look for systemd in the environment.
  int64_t memory_limit = 0;  // Zero: what the host and the cgroup allow.
  int threads = 0;           // Zero: one for each usable CPU.
};

// Serves from Start until it is destroyed, and then removes its files. Under a supervisor its jobs
// stay in the descriptor store.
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
  virtual bool RetireIfIdle(Seconds first_patience, Seconds patience) = 0;
};

}  // namespace offloadd

#endif  // SERVER_DAEMON_H_
