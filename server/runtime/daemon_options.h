// The settings of a daemon, which its flags give.
#ifndef SERVER_RUNTIME_DAEMON_OPTIONS_H_
#define SERVER_RUNTIME_DAEMON_OPTIONS_H_

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "base/clock.h"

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

}  // namespace offloadd

#endif  // SERVER_RUNTIME_DAEMON_OPTIONS_H_
