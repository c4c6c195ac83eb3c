#include "base/numa.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace offloadd {
namespace {

// From a file such as "0-3,8,10-11".
std::vector<int> NumbersIn(const std::string& path) {
  std::vector<int> numbers;
  const std::string text = ReadSmallFile(path).value_or("");
  for (const absl::string_view range : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, '-');
    int first = 0, last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) continue;
    for (int number = first; number <= last; ++number) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

std::vector<NumaNode> NumaNodes(const std::string& root, const std::vector<int>& allowed) {
  const std::string folder = root + "/sys/devices/system/node/";
  std::vector<NumaNode> nodes;
  for (const int id : NumbersIn(folder + "online")) {
    std::vector<int> cpus = NumbersIn(absl::StrCat(folder, "node", id, "/cpulist"));
    std::erase_if(cpus, [&](int cpu) {
      return !allowed.empty() && !std::ranges::binary_search(allowed, cpu);
    });
    if (!cpus.empty()) nodes.push_back({id, std::move(cpus)});
  }
  return nodes;
}

std::optional<int> NodeOfPciDevice(const std::string& root, const std::string& bus_id) {
  const std::string path =
      root + "/sys/bus/pci/devices/" + absl::AsciiStrToLower(bus_id) + "/numa_node";
  int node = -1;
  if (absl::SimpleAtoi(ReadSmallFile(path).value_or(""), &node) && node >= 0) return node;
  return std::nullopt;
}

}  // namespace offloadd
