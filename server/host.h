// What the machine and this process's cgroups (v1 or v2) allow.
#ifndef SERVER_HOST_H_
#define SERVER_HOST_H_

#include <cstdint>
#include <string>

namespace offloadd {

struct Headroom {
  int64_t bytes = 0;
  std::string bound;  // Completes "... is available".
};

// `root` is the folder that holds proc and sys: empty, but in tests.
Headroom MemoryHeadroom(const std::string& root);

// The CPUs in the affinity mask, or the cgroup quota rounded up if that is less.
int UsableCpus(const std::string& root);

}  // namespace offloadd

#endif  // SERVER_HOST_H_
