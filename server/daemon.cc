#include "server/daemon.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>
#include <future>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/socket.h"
#include "base/text.h"
#include "kernels/update.h"
#include "proto/limits.h"
#include "server/inspect/metrics.h"
#include "server/rpc/grpc_server.h"
#include "server/rpc/socket_server.h"

namespace offloadd {
namespace {

// Owns a socket path. Binding would take it from a running daemon without a word.
class SocketClaim {
 public:
  Status Take(const std::string& socket, bool restarts) {
    const std::string path = LockFilePath(socket);
    UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (!fd.valid()) return SystemError(errno, "cannot create ", Quoted(path));
    // A daemon that is leaving removes the file, and a lock on a removed file guards nothing.
    struct stat locked = {};
    if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0 || fstat(fd.get(), &locked) != 0 ||
        locked.st_nlink == 0) {
      return Error(absl::StatusCode::kAlreadyExists, "another daemon is using ", Quoted(socket));
    }
    if (ftruncate(fd.get(), restarts ? 1 : 0) != 0) return SystemError(errno, Quoted(path));
    socket_ = socket;
    restarts_ = restarts;
    lock_ = std::move(fd);
    return {};
  }

  ~SocketClaim() {
    if (!lock_.valid() || restarts_) return;  // Clients that find the files wait for the next one.
    for (const auto& path : {socket_, DescriptorSocketPath(socket_), LockFilePath(socket_)})
      unlink(path.c_str());
  }

 private:
  std::string socket_;
  bool restarts_ = false;
  UniqueFd lock_;
};

Status CheckSocket(const std::string& socket) {
  const size_t most = kMaxSocketPathBytes - DescriptorSocketPath("").size();
  if (socket.size() > most)
    return Invalid("the socket path ", Quoted(socket), " is longer than ", most, " bytes");
  for (const std::string& path : {socket, DescriptorSocketPath(socket)}) {
    struct stat existing = {};
    if (lstat(path.c_str(), &existing) == 0 && !S_ISSOCK(existing.st_mode))
      return Invalid(Quoted(path), " exists and is not a socket");
  }
  return {};
}

// Creates nothing that lasts.
Status CheckFolders(const DaemonOptions& options) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (const fs::path folder = fs::absolute(options.socket, ignored).parent_path();
      !is_directory(folder, ignored)) {
    Log("warning: the socket's folder ", Quoted(folder.string()),
        " must exist when the daemon starts");
  }
  if (options.nvme_dir.empty()) return {};
  fs::path existing = fs::absolute(options.nvme_dir, ignored);
  if (!exists(existing, ignored))
    Log("warning: the NVMe folder ", Quoted(options.nvme_dir), " is new: is its disk mounted?");
  while (!exists(existing, ignored) && existing.has_relative_path())
    existing = existing.parent_path();
  const Status status = Disk(existing, nullptr).Check();
  return status.ok() ? status
                     : Invalid("--nvme-dir ", Quoted(options.nvme_dir), ": ", status.message());
}

// As many as were asked for, or as the limits leave room for beside the daemon's other threads.
StatusOr<int> CountWorkers(const DaemonOptions& options) {
  const int wanted =
      options.threads > 0 ? options.threads : std::min(UsableCpus(""), Pool::kMaxThreads);
  // gRPC has one for each of the machine's CPUs, up to 32.
  const auto cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_CONF));
  const int others = SocketServer::kReservedThreads + std::clamp(cpus, 2, 32) + 24;
  const int possible = StartableThreads(wanted + others) - others;
  if (possible >= wanted) return wanted;
  RETURN_IF_ERROR(CheckAddressSpaceFor(Claimant::kSession));
  if (possible < 1) return NoThreads();
  // Trainers and their data loaders count against the same limits.
  const int workers = (possible + 1) / 2;
  Log("warning: updates get ", workers, " threads and not ", wanted, ", as ",
      NoThreads().message());
  return workers;
}

class RunningDaemon final : public Daemon {
 public:
  RunningDaemon(const DaemonOptions& options, int workers)
      : resources_(
            options.memory_limit, [] { return MemoryHeadroom(""); }, workers, options.nvme_dir,
            options.numa ? NumaNodes("", AllowedCpus()) : std::vector<NumaNode>()),
        registry_(resources_, options.keep_jobs) {}

  ~RunningDaemon() override {
    resources_.descriptor_store.Notify("STOPPING=1");
    registry_.Stop();
    metrics_.reset();
    // Together, since a session of either may be waiting for a reader of the other.
    // If no thread can start, it runs in `wait`.
    const auto other = std::async([this] { grpc_.reset(); });
    sockets_.reset();
    other.wait();
    ticker_ = {};
    resources_.descriptor_store.Seal();
  }

  Status Listen(const DaemonOptions& options) {
    if (options.supervised) RETURN_IF_ERROR(resources_.descriptor_store.ConnectToSupervisor());
    RETURN_IF_ERROR(claim_.Take(options.socket, resources_.descriptor_store.supervised()));
    RETURN_IF_ERROR(resources_.disk.Check());
    resources_.pool.StartThreads();
    // Clients that connect now wait in the backlog, so whoever gets an answer finds both sockets.
    ASSIGN_OR_RETURN(UniqueFd listener,
                     ListenOn(DescriptorSocketPath(options.socket), options.socket_mode));
    registry_.Recover();
    RETURN_IF_ERROR(CheckProcessLimitsFor(Claimant::kSession));
    ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(options, registry_));
    if (!options.metrics.empty()) {
      ASSIGN_OR_RETURN(metrics_, MetricsServer::Start(options.metrics, registry_));
      Log("metrics are on port ", metrics_->port());
    }
    sockets_ = std::make_unique<SocketServer>(std::move(listener), registry_);
    ticker_ = std::jthread([this](const std::stop_token& stop) { Tick(stop); });
    const Headroom room = resources_.budget.Available();
    Log("version ", kVersion, " serves ", Quoted(options.socket),
        options.listen.empty() ? "" : absl::StrCat(" and port ", tcp_port()), " with ",
        resources_.pool.threads(), " threads (", SimdTargetName(), "); ", FormatBytes(room.bytes),
        " is available ", room.bound);
    resources_.descriptor_store.Notify("READY=1");
    return {};
  }

  int tcp_port() const override { return grpc_->tcp_port(); }

  bool HasTrainers() const override { return registry_.HasTrainers(); }

  bool RetireIfIdle(Seconds first_timeout, Seconds timeout) override {
    return registry_.RetireIfIdle(first_timeout, timeout);
  }

 private:
  void Tick(const std::stop_token& stop) {
    int64_t granted = -1;
    for (int64_t tick = 0; SleepUnlessStopped(stop, Seconds(0.2)); ++tick) {
      registry_.Tick();
      if (tick % 5 == 0) NotifyWatchdog();
      const int64_t now = resources_.budget.granted();
      // The heap would otherwise keep the buffers of jobs that have gone.
      if (now < granted) malloc_trim(0);
      if (std::exchange(granted, now) == now) continue;
      const size_t shards = registry_.All().size();
      resources_.descriptor_store.Notify(absl::StrCat(
          "STATUS=", shards, shards == 1 ? " shard" : " shards", " in ", FormatBytes(now)));
    }
  }

  // By way of the registry's lock and a worker, so that systemd hears nothing if either is stuck.
  // Workers take turns, so a long update does not delay it.
  void NotifyWatchdog() {
    if (!watched_ || probing_.exchange(true)) return;
    resources_.pool.Post([this] { probing_ = false; });
    resources_.descriptor_store.Notify("WATCHDOG=1");
  }

  const bool watched_ = !Variable("WATCHDOG_USEC").empty();
  std::atomic<bool> probing_ = false;
  SocketClaim claim_;
  Resources resources_;
  Registry registry_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<SocketServer> sockets_;
  std::jthread ticker_;
};

}  // namespace

Status Daemon::Check(const DaemonOptions& options) {
  if (!options.simd.empty() && !ChooseSimdTarget(options.simd)) {
    return Invalid("--simd: this CPU cannot run ", Quoted(options.simd), ", only ",
                   absl::StrJoin(SimdTargetNames(), ", "));
  }
  if (options.metrics.starts_with('[')) return Invalid("--metrics takes no IPv6 address");
  if (!options.metrics.empty() && options.metrics == options.listen &&
      !options.listen.ends_with(":0")) {
    return Invalid("--metrics and --listen need different ports");
  }
  if (options.memory_limit > 0 && options.memory_limit <= kDaemonOwnBytes) {
    return Invalid("--memory-limit ", FormatBytes(options.memory_limit),
                   " leaves nothing for jobs: give a size with its unit, such as 64GiB");
  }
  RETURN_IF_ERROR(CheckSocket(options.socket));
  RETURN_IF_ERROR(CheckFolders(options));
  return GrpcServer::Check(options);
}

StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options) {
  RETURN_IF_ERROR(Check(options));
  // Keeps the buffers of remote pieces in the heap. Faulting them in anew each time takes a third
  // of the gRPC transport's speed.
  mallopt(M_MMAP_THRESHOLD, 4 * kMaxPieceBytes);
  mallopt(M_TRIM_THRESHOLD, 16 * kMaxPieceBytes);
  // Each further arena would keep that much, beyond the reach of malloc_trim, and reserve 64 MiB of
  // address space at any time. Workers' small blocks come from their own caches.
  mallopt(M_ARENA_MAX, 1);
  ASSIGN_OR_RETURN(const int workers, CountWorkers(options));
  auto daemon = std::make_unique<RunningDaemon>(options, workers);
  try {
    RETURN_IF_ERROR(daemon->Listen(options));
  } catch (const std::system_error&) {
    return NoThreads();
  }
  return daemon;
}

}  // namespace offloadd
