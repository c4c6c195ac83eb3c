// A real daemon inside the test's own process.
#ifndef TESTS_TEST_DAEMON_H_
#define TESTS_TEST_DAEMON_H_

#include <unistd.h>

#include <stdexcept>

#include "server/daemon.h"

namespace offloadd {

class TestDaemon {
 public:
  explicit TestDaemon(DaemonOptions options = {}) {
    // Bazel's own temporary folder is too long for a socket's path.
    if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot make " + folder_);
    options.socket = folder_ + "/d.sock";
    options.listen = "127.0.0.1:0";
    auto daemon = Daemon::Start(options);
    if (!daemon.ok()) throw std::runtime_error(daemon.status().ToString());
    daemon_ = *std::move(daemon);
    local_ = "unix:" + options.socket;
    remote_ = absl::StrCat("127.0.0.1:", daemon_->tcp_port());
  }
  ~TestDaemon() {
    Stop();
    rmdir(folder_.c_str());
  }

  void Stop() { daemon_.reset(); }
  const char* address(bool remote = false) const { return (remote ? remote_ : local_).c_str(); }

 private:
  std::string folder_ = "/tmp/offloadd-test-XXXXXX";
  std::string local_, remote_;
  std::unique_ptr<Daemon> daemon_;
};

}  // namespace offloadd

#endif  // TESTS_TEST_DAEMON_H_
