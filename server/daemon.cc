#include "server/daemon.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "kernels/adam.h"
#include "proto/limits.h"
#include "proto/log.h"
#include "proto/text.h"
#include "server/grpc_server.h"
#include "server/socket_server.h"

namespace offloadd {
namespace {

// Owns a socket path. gRPC would take it from a running daemon without a word.
class SocketClaim {
 public:
  Status Take(const std::string& socket) {
    for (const std::string& path : {socket, DescriptorSocketPath(socket)}) {
      struct stat existing = {};
      if (lstat(path.c_str(), &existing) == 0 && !S_ISSOCK(existing.st_mode)) {
        return Invalid(Quoted(path), " exists and is not a socket");
      }
    }
    const std::string path = socket + ".lock";
    UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (!fd.valid()) return SystemError(errno, "cannot create ", Quoted(path));
    // A daemon that is leaving removes the file, and a lock on a removed file guards nothing.
    struct stat locked = {};
    if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0 || fstat(fd.get(), &locked) != 0 ||
        locked.st_nlink == 0) {
      return Error(absl::StatusCode::kAlreadyExists, "another daemon is using ", Quoted(socket));
    }
    socket_ = socket;
    lock_ = std::move(fd);
    return {};
  }

  ~SocketClaim() {
    if (!lock_.valid()) return;
    for (const auto& path : {socket_, DescriptorSocketPath(socket_), socket_ + ".lock"})
      unlink(path.c_str());
  }

 private:
  std::string socket_;
  UniqueFd lock_;
};

class RunningDaemon final : public Daemon {
 public:
  explicit RunningDaemon(const DaemonOptions& options)
      : budget_(options.memory_limit, [] { return MemoryHeadroom(""); }),
        pool_(options.threads > 0 ? options.threads : std::min(UsableCpus(""), Pool::kMaxThreads)),
        registry_({budget_, pool_}) {}

  Status Listen(const DaemonOptions& options) {
    RETURN_IF_ERROR(claim_.Take(options.socket));
    // Clients that connect now wait in the backlog, so whoever gets an answer finds both sockets.
    ASSIGN_OR_RETURN(UniqueFd listener, ListenOn(DescriptorSocketPath(options.socket)));
    ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(options, registry_));
    sockets_ = std::make_unique<SocketServer>(std::move(listener), registry_);
    const Headroom room = budget_.Available();
    Log("version ", kVersion, " serves ", Quoted(options.socket),
        options.listen.empty() ? "" : absl::StrCat(" and port ", tcp_port()), " with ",
        pool_.threads(), " threads (", SimdTargetName(), "); ", FormatBytes(room.bytes),
        " is available ", room.bound);
    return {};
  }

  int tcp_port() const override { return grpc_->tcp_port(); }

  bool RetireIfIdle(Seconds first_patience, Seconds patience) override {
    return registry_.RetireIfIdle(first_patience, patience);
  }

 private:
  SocketClaim claim_;
  Budget budget_;
  Pool pool_;
  Registry registry_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<SocketServer> sockets_;
};

}  // namespace

StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options) {
  // Keeps the buffers of remote pieces in the heap. Faulting them in anew each time takes a third
  // of the gRPC transport's speed.
  mallopt(M_MMAP_THRESHOLD, 4 * kMaxPieceBytes);
  mallopt(M_TRIM_THRESHOLD, 16 * kMaxPieceBytes);
  auto daemon = std::make_unique<RunningDaemon>(options);
  RETURN_IF_ERROR(daemon->Listen(options));
  return daemon;
}

}  // namespace offloadd
