#include "base/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace offloadd {
namespace {

std::string Contents(const std::string& path) { return ReadSmallFile(path).value_or(""); }

// The number at the start of `text`. "max" and -1 mean no limit.
std::optional<int64_t> Number(const std::string& text) {
  int64_t number = -1;
  if (std::istringstream(text) >> number && number >= 0) return number;
  return std::nullopt;
}

std::optional<int64_t> Field(const std::string& text, const std::string& name) {
  const size_t at = ("\n" + text).find("\n" + name + " ");
  return at == std::string::npos ? std::nullopt : Number(text.substr(at + name.size()));
}

// This process's cgroup folders for `controller`, and all their ancestors. In a container some of
// them do not exist, and the mount's top is its own cgroup.
std::vector<std::string> CgroupFolders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::istringstream lines(Contents(root + "/proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3) continue;
    const bool v2 = parts[1].empty();
    if (!v2 && !absl::StrContains("," + parts[1] + ",", "," + controller + ",")) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (v2 ? "" : "/" + controller);
    for (std::filesystem::path path = parts[2];; path = path.parent_path()) {
      folders.push_back(mount + path.string() + "/");
      if (!path.has_relative_path()) break;
    }
  }
  return folders;
}

}  // namespace

Headroom MemoryHeadroom(const std::string& root) {
  const auto kib = Field(Contents(root + "/proc/meminfo"), "MemAvailable:");
  Headroom least = {kib ? *kib * 1024 : INT64_MAX, "on this host"};
  const struct {
    const char *limit, *usage, *prefix;
  } versions[] = {{"memory.max", "memory.current", ""},
                  {"memory.high", "memory.current", ""},
                  {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
                  {"memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes", "total_"}};
  for (const std::string& folder : CgroupFolders(root, "memory")) {
    for (const auto& names : versions) {
      auto limit = Number(Contents(folder + names.limit));
      if (!limit) continue;
      const std::string stat = Contents(folder + "memory.stat");
      // Version 1 also tells of ancestors that a container's mount hides.
      limit = std::min(*limit, Field(stat, "hierarchical_memory_limit").value_or(INT64_MAX));
      int64_t used = Number(Contents(folder + names.usage)).value_or(0);
      // The kernel drops cached files before it kills.
      for (const char* cache : {"active_file", "inactive_file"}) {
        used -= Field(stat, absl::StrCat(names.prefix, cache)).value_or(0);
      }
      const int64_t left = std::max<int64_t>(*limit - std::max<int64_t>(used, 0), 0);
      if (left < least.bytes) least = {left, "under the cgroup limit of " + FormatBytes(*limit)};
    }
  }
  return least;
}

std::string CgroupsAboveTask(const std::string& root) {
  std::string text;
  std::istringstream lines(Contents(root + "/proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const size_t task = line.find("/task_", line.find("/step_"));
    const bool innermost = task != std::string::npos && task == line.rfind('/');
    absl::StrAppend(&text, innermost ? line.substr(0, task) : line, "\n");
  }
  return text;
}

std::vector<int> AllowedCpus() {
  cpu_set_t sets[8] = {};
  sched_getaffinity(getpid(), sizeof sets, sets);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 8 * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets)) cpus.push_back(cpu);
  }
  return cpus;
}

int64_t FreeBytesIn(const std::string& folder) {
  std::error_code failure;
  const auto space = std::filesystem::space(folder, failure);
  return failure ? 0 : static_cast<int64_t>(space.available);
}

int UsableCpus(const std::string& root) {
  int64_t cpus = std::max<int64_t>(std::ssize(AllowedCpus()), 1);
  for (const std::string& folder : CgroupFolders(root, "cpu")) {
    std::istringstream text(Contents(folder + "cpu.max") + Contents(folder + "cpu.cfs_quota_us") +
                            Contents(folder + "cpu.cfs_period_us"));
    int64_t quota = 0;
    int64_t period = 0;
    if (text >> quota >> period && quota > 0 && period > 0) {
      cpus = std::min(cpus, (quota + period - 1) / period);
    }
  }
  return static_cast<int>(cpus);
}

}  // namespace offloadd
