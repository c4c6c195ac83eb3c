#include "client/ctl/doctor.h"

#include <sys/resource.h>

#include "absl/strings/str_format.h"
#include "base/host.h"
#include "base/numa.h"
#include "base/text.h"
#include "client/ctl/daemon.h"
#include "client/ctl/trial.h"
#include "client/device/cuda_driver.h"
#include "proto/limits.h"
#include "storage/io/io.h"
#include "storage/state/region.h"

namespace offloadd {
namespace {

constexpr int64_t kTrialParameters = 32 << 20;

struct Finding {
  std::string check, found;
  std::string advice;  // Makes it a warning.
  bool failed = false;
};
using Findings = std::vector<Finding>;

std::string If(bool condition, const std::string& advice) { return condition ? advice : ""; }

Finding CheckMemlock() {
  rlimit limit = {};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return {"memlock", "unlimited"};
  return {"memlock", FormatBytes(static_cast<int64_t>(limit.rlim_cur)),
          "NCCL over InfiniBand needs more in the trainers: ulimit -l unlimited, or docker "
          "--ulimit memlock=-1"};
}

Finding CheckHugePages() {
  const auto region = Region::Create("offloadd-doctor", kHugePageBytes);
  if (region.ok() && region->Collapse(0)) return {"huge pages", "shared memory gets them"};
  return {"huge pages", "shared memory gets none",
          "they make updates a few percent faster: use Linux 6.1 or later, and write advise to "
          "/sys/kernel/mm/transparent_hugepage/shmem_enabled"};
}

Finding CheckNuma() {
  const int64_t all = std::ssize(NumaNodes("", {})),
                usable = std::ssize(NumaNodes("", AllowedCpus()));
  if (all <= 1) return {"NUMA", "one node"};
  return {"NUMA", absl::StrCat("CPUs on ", usable, " of ", all, " nodes"),
          If(usable < all,
             "GPUs on the other nodes will use far memory: allow the daemon CPUs on each")};
}

Finding CheckCuda() {
  const CudaBuild build = ThisCudaBuild();
  const std::string built =
      build.version == 0 ? "built without CUDA" : "built with CUDA " + CudaRelease(build.version);
  const auto driver = ReadCudaDriver(/*load=*/true);
  if (!driver) return {"CUDA", built + "; no NVIDIA driver"};
  const std::string found = absl::StrCat(
      built, "; a driver for CUDA ", CudaRelease(driver->version), "; GPUs: ", driver->gpus.size());
  if (build.version == 0)
    return {"CUDA", found, If(!driver->gpus.empty(), "to use them, build with OFFLOADD_CUDA=1")};
  for (int index = 0; index < std::ssize(driver->gpus); ++index) {
    const std::string mismatch = CudaMismatch(build, *driver, index);
    if (!mismatch.empty()) return {"CUDA", found, mismatch, true};
  }
  return {"CUDA", found,
          If(driver->error != 0, absl::StrCat("the driver did not start, with error ",
                                              driver->error, ": see what nvidia-smi says"))};
}

Findings CheckMachine() {
  const Headroom room = MemoryHeadroom("");
  const int64_t allowed = std::ssize(AllowedCpus()), usable = UsableCpus("");
  const Status ring = NewRingIo().status();
  return {{"memory", absl::StrCat(FormatBytes(room.bytes), " available ", room.bound),
           If(room.bytes < (int64_t{2} << 30),
              "that holds under 150M parameters: raise the limit, or keep state on NVMe")},
          {"CPUs",
           absl::StrCat(usable, usable < allowed
                                    ? absl::StrCat(" of ", allowed, ", by the cgroup's quota")
                                    : " allowed"),
           If(usable < 8,
              "an update needs about 8 cores to use a server's memory bandwidth: allow more if "
              "there are any")},
          CheckMemlock(),
          {"io_uring", ring.ok() ? "works" : std::string(ring.message()),
           If(!ring.ok(),
              "NVMe will go through threads: allow it in the seccomp profile, and set "
              "kernel.io_uring_disabled=0")},
          CheckHugePages(),
          CheckNuma(),
          CheckCuda()};
}

void CheckDaemon(const v1::GetStatusResponse& status, Findings& findings) {
  findings.push_back({"daemon",
                      absl::StrCat("version ", status.version(), ", ", status.threads(),
                                   " threads, ", FormatBytes(status.memory_available_bytes()),
                                   " available ", status.memory_bound()),
                      If(status.version() != kVersion,
                         absl::StrCat("this is version ", kVersion, ": upgrade the older one"))});
  findings.push_back(
      {"restarts", status.supervised() ? "keep jobs" : "end all jobs",
       If(!status.supervised(), "for jobs to outlive the daemon, run it as the offloadd service")});
  findings.push_back({"SIMD", status.simd(),
                      If(status.simd() == "SCALAR" || status.simd() == "EMU128",
                         "updates will be slow: give a virtual machine the host's CPU type, and "
                         "leave out --simd")});
}

Finding FindingOf(const std::string& check, const StatusOr<Trial>& trial) {
  if (!trial.ok()) {
    const std::string why(trial.status().message());
    const bool may_not = why.ends_with(kOnlyInspectsMessage);
    return {check, may_not ? "not run" : "cannot run a job", why, !may_not};
  }
  const bool wrong = !(trial->error < 1e-5);
  return {check,
          absl::StrFormat("within %.1g of AdamW in fp64; updates move %.1f GB/s", trial->error,
                          trial->bytes_per_second / 1e9),
          If(wrong, "do not train here: test the memory, try --simd avx2, and report this"), wrong};
}

Finding CheckBandwidth(const Trial& trial, int64_t parameters, int threads) {
  const auto limit = MeasureBandwidth(14 * parameters, threads);
  if (!limit.ok()) return {"bandwidth", "not measured", std::string(limit.status().message())};
  const double share = trial.bytes_per_second / *limit;
  return {"bandwidth",
          absl::StrFormat("memory moves %.1f GB/s on %d threads, and an update %.0f%% of that",
                          *limit / 1e9, threads, 100 * share),
          If(share < 0.5,
             "other work may be using the daemon's cores: try again when the node is idle, or "
             "raise --threads")};
}

void CheckJobs(const std::string& address, Findings& findings) {
  StatusOr<v1::GetStatusResponse> status;
  bool local = false;
  const auto ask = [&] {
    // Resolved, so that it is the library's daemon and not another of this user's.
    const auto resolved = Address::Resolve(address);
    const auto daemon =
        resolved.ok() ? DaemonClient::Find(resolved->ToString()) : resolved.status();
    status = daemon.ok() ? daemon->Ask(&DaemonClient::Stub::GetStatus) : daemon.status();
    local = resolved.ok() && !resolved->socket.empty();
  };
  ask();
  const int64_t room = std::min(MemoryHeadroom("").bytes,
                                status.ok() ? status->memory_available_bytes() : INT64_MAX);
  const int64_t parameters = std::clamp<int64_t>(room / 100, 1 << 16, kTrialParameters);
  const auto trial = RunTrial(address, parameters, false, ask);
  if (status.ok()) CheckDaemon(*status, findings);
  findings.push_back(FindingOf("steps", trial));
  if (!trial.ok() || !status.ok()) return;
  if (local) findings.push_back(CheckBandwidth(*trial, parameters, UsableCpus("")));
  if (!status->nvme_dir().empty())
    findings.push_back(FindingOf("steps on NVMe", RunTrial(address, parameters, true, [] {})));
}

}  // namespace

Output ReportDoctor(const Command& command) {
  Findings findings = CheckMachine();
  for (const std::string& address : command.addresses) {
    if (command.addresses.size() > 1) findings.push_back({"address", address});
    CheckJobs(address, findings);
  }
  Output output;
  Table table;
  for (const Finding& finding : findings) {
    const char* result = finding.failed ? "fail" : finding.advice.empty() ? "ok" : "warn";
    table.push_back({result, finding.check, finding.found});
    if (!finding.advice.empty()) table.push_back({"", "", "-> " + finding.advice});
    output.json["checks"].push_back({{"check", finding.check},
                                     {"result", result},
                                     {"found", finding.found},
                                     {"advice", finding.advice}});
    if (finding.failed)
      output.status = absl::UnknownError("the check '" + finding.check + "' has failed");
  }
  output.text = Aligned(table);
  return output;
}

}  // namespace offloadd
