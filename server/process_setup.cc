#include "server/process_setup.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <cstring>

#include "absl/synchronization/mutex.h"
#include "base/log.h"

namespace offloadd {
namespace {

// Threads log while they hold locks, so a full pipe or a stopped terminal must not hold them up.
void WriteOrDrop(const std::string& line) {
  constexpr int kTimeoutMs = 1000;
  ABSL_CONST_INIT static absl::Mutex mutex(absl::kConstInit);
  static int64_t dropped = 0;  // Guarded by the mutex.
  const absl::MutexLock lock(&mutex);
  const std::string text =
      dropped == 0 ? line
                   : absl::StrCat("\noffloadd: ", dropped, " lines of the log were lost\n", line);
  for (std::string_view rest = text; !rest.empty();) {
    pollfd output = {STDERR_FILENO, POLLOUT, 0};
    const bool ready = poll(&output, 1, dropped == 0 ? kTimeoutMs : 0) > 0;
    const ssize_t count =
        ready ? write(STDERR_FILENO, rest.data(), std::min<size_t>(rest.size(), PIPE_BUF)) : 0;
    if (count <= 0) {
      ++dropped;
      return;
    }
    rest.remove_prefix(count);
  }
  dropped = 0;
}

}  // namespace

void SecureStandardStreams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd) _exit(1);
  }
  write_log_line = WriteOrDrop;
}

void PrepareForLimits() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  if (getrlimit(RLIMIT_CPU, &limit) == 0 && limit.rlim_max != RLIM_INFINITY) {
    Log("warning: the kernel will kill the daemon after ", limit.rlim_max,
        " s of CPU time (ulimit -t)");
  }
  // Schedulers send SIGUSR1 or SIGUSR2 to all of a job's processes, as a warning.
  for (const int number : {SIGPIPE, SIGXFSZ, SIGXCPU, SIGTTOU, SIGUSR1, SIGUSR2}) {
    (void)signal(number, SIG_IGN);
  }
  // The default is ulimit -s, which clusters raise, and each connection has a thread.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

void DropBinding() {
  cpu_set_t all[8];
  memset(all, 0xFF, sizeof all);
  sched_setaffinity(0, sizeof all, all);
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

}  // namespace offloadd
