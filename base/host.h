// What the machine and this process's cgroups (v1 or v2) allow.
#ifndef BASE_HOST_H_
#define BASE_HOST_H_

#include <cstdint>
#include <string>
#include <vector>

namespace offloadd {

struct Headroom {
  int64_t bytes = 0;
  std::string bound;  // Completes "... is available".
};

// `root` is the folder that holds proc and sys: empty, but in tests.
Headroom MemoryHeadroom(const std::string& root);

// The text of /proc/self/cgroup, less the cgroups of Slurm's tasks. Slurm sets its limits on the
// job and the step, and ends a step's processes together.
std::string CgroupsAboveTask(const std::string& root);

// Zero if there is no such folder.
int64_t FreeBytesIn(const std::string& folder);

// Those in the process's affinity mask, ascending.
std::vector<int> AllowedCpus();

// The CPUs in the affinity mask, or the cgroup quota rounded up if that is less.
int UsableCpus(const std::string& root);

}  // namespace offloadd

#endif  // BASE_HOST_H_
