#include "server/runtime/process_limits.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <latch>
#include <sstream>
#include <thread>

#include "base/text.h"

namespace offloadd {
namespace {

constexpr int64_t kAddressSpaceShare = 32 << 20;

int64_t SoftLimit(int resource) {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

// Zero if it cannot be read.
int64_t NumberIn(const char* path, int index) {
  std::istringstream text(ReadSmallFile(path).value_or(""));
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) text >> number;
  return number;
}

// The kernel hands out the lowest number, so the free ones are at the top.
bool HasFreeDescriptors(int limit, int wanted) {
  std::vector<pollfd> numbers;
  for (int end = limit; end > 0 && wanted > 0;) {
    numbers.clear();
    while (end > 0 && numbers.size() < 1024) numbers.push_back({--end, 0, 0});
    poll(numbers.data(), numbers.size(), 0);
    wanted -= static_cast<int>(std::ranges::count(numbers, POLLNVAL, &pollfd::revents));
  }
  return wanted <= 0;
}

Headroom AddressSpaceFor(Claimant claimant) {
  const struct {
    int resource, field;
    const char* name;
  } limits[] = {{RLIMIT_AS, 0, "address space (ulimit -v)"}, {RLIMIT_DATA, 5, "data (ulimit -d)"}};
  Headroom least = {INT64_MAX};
  for (const auto& [resource, field, name] : limits) {
    const int64_t limit = SoftLimit(resource);
    if (limit == INT64_MAX) continue;
    const int64_t left = limit - NumberIn("/proc/self/statm", field) * getpagesize() -
                         static_cast<int>(claimant) * kAddressSpaceShare;
    // Jobs' memory is shared, and so is not data.
    if (left >= least.bytes || (resource == RLIMIT_DATA && left >= 0)) continue;
    least = {left, absl::StrCat("under the daemon's limit of ", FormatBytes(limit), " of ", name)};
  }
  return least;
}

}  // namespace

Status CheckDescriptorsFor(Claimant claimant) {
  // A descriptor comes with up to two mappings: a job's memory, or a thread's stack and guard.
  static const int64_t mappings = NumberIn("/proc/sys/vm/max_map_count", 0);
  const int64_t files = std::min<int64_t>(SoftLimit(RLIMIT_NOFILE), INT32_MAX);
  const auto limit = static_cast<int>(mappings > 0 ? std::min(files, mappings / 2) : files);
  const int share = std::clamp(limit / 16, 8, 256);
  if (HasFreeDescriptors(limit, static_cast<int>(claimant) * share)) return {};
  return Error(absl::StatusCode::kResourceExhausted, "the daemon is near its limit of ", limit,
               " open files (", limit == files ? "ulimit -n" : "half of vm.max_map_count",
               "), and keeps the rest for the jobs that it has");
}

Status CheckAddressSpaceFor(Claimant claimant) {
  const Headroom room = AddressSpaceFor(claimant);
  if (room.bytes >= 0) return {};
  return Error(absl::StatusCode::kResourceExhausted, "what is left ", room.bound,
               " is kept for the jobs that it has");
}

Status CheckProcessLimitsFor(Claimant claimant) {
  RETURN_IF_ERROR(CheckDescriptorsFor(claimant));
  return CheckAddressSpaceFor(claimant);
}

Headroom AddressSpaceHeadroom() { return AddressSpaceFor(Claimant::kNewJob); }

int StartableThreads(int wanted) {
  std::latch counted(1);
  std::vector<std::jthread> threads;
  threads.reserve(wanted);
  while (std::ssize(threads) < wanted) {
    try {
      threads.emplace_back([&] { counted.wait(); });
    } catch (const std::exception&) {
      break;
    }
  }
  counted.count_down();
  return static_cast<int>(threads.size());
}

Status NoThreads() {
  return absl::ResourceExhaustedError(
      "the daemon cannot start more threads: raise ulimit -u, or its cgroup's pids.max");
}

}  // namespace offloadd
