// The machine's NUMA nodes. `root` is the folder that holds sys: empty, but in tests.
#ifndef BASE_NUMA_H_
#define BASE_NUMA_H_

#include <optional>
#include <string>
#include <vector>

namespace offloadd {

struct NumaNode {
  int id = 0;
  std::vector<int> cpus;  // Ascending.
};

// The nodes that have one of the `allowed` CPUs, with only those, by id. No CPUs means all. There
// are none if the kernel tells of none.
std::vector<NumaNode> NumaNodes(const std::string& root, const std::vector<int>& allowed);

// For an address such as "0000:3B:00.0".
std::optional<int> NodeOfPciDevice(const std::string& root, const std::string& bus_id);

}  // namespace offloadd

#endif  // BASE_NUMA_H_
