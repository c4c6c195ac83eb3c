// A step on NVMe beside fio's mixed direct reads and writes, in the same folder.
//
// Also takes nvme=FOLDER (default: /var/tmp).
#include <fstream>

#include "absl/strings/str_split.h"
#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

// What this process, and so its daemon, has moved to and from devices.
double BytesMoved() {
  std::ifstream io("/proc/self/io");
  double total = 0;
  std::string key;
  for (double value = 0; io >> key >> value;) {
    if (key == "read_bytes:" || key == "write_bytes:") total += value;
  }
  return total;
}

// Bytes a second, both ways together. The file is `size` long, and twice that is moved. Like the
// daemon, fio gets huge pages for its buffers, which is worth a quarter of its speed.
StatusOr<double> RunFio(int64_t size, const char* settings) {
  const std::string command = absl::StrCat(
      "GLIBC_TUNABLES=glibc.malloc.hugetlb=1 fio --name=peer --filename=offloadd-fio --direct=1 "
      "--ioengine=io_uring --minimal --loops=2 "
      "--size=",
      size, " ", settings);
  FILE* output = popen(command.c_str(), "r");
  char line[8192] = {};
  const bool said = output != nullptr && fgets(line, sizeof line, output) != nullptr;
  const std::vector<std::string> fields = absl::StrSplit(line, ';');
  if (output == nullptr || pclose(output) != 0 || !said || fields.size() < 48) {
    return absl::InternalError("this failed: " + command);
  }
  return (std::stod(fields[6]) + std::stod(fields[47])) * 1024;
}

Status MeasureNvme(Bench& bench) {
  const std::string folder = bench.Text("nvme", "/var/tmp");
  if (chdir(folder.c_str()) != 0) return SystemError(errno, folder);
  const TestDaemon daemon({.nvme_dir = "."});
  BareShard shard;
  wire::Open open;
  open.set_storage(wire::STORAGE_NVME);
  RETURN_IF_ERROR(shard.Open(daemon.address(), bench.sizes(), open));
  while (bench.NextRound(9)) {
    ASSIGN_OR_RETURN(const double in_order,
                     RunFio(12 * bench.parameters(), "--rw=rw --bs=1536k --iodepth=16"));
    ASSIGN_OR_RETURN(const double at_random,
                     RunFio(12 * bench.parameters(), "--rw=randrw --bs=1m --iodepth=64"));
    const double before = BytesMoved();
    shard.FillSlots();
    RETURN_IF_ERROR(shard.Deliver());
    const double at_commit = BytesMoved();
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(shard.StartUpdate());
    RETURN_IF_ERROR(shard.AwaitWeights());
    const double ours = (BytesMoved() - at_commit) / SecondsSince(start);  // Less the read-ahead.
    bench.Record("bytes a parameter", (BytesMoved() - before) / bench.parameters());
    bench.Record("GB/s", ours / 1e9);
    bench.Record("GB/s of sequential fio", in_order / 1e9);
    bench.Record("GB/s of random fio", at_random / 1e9);
    bench.Record("share of sequential fio", ours / in_order);
    bench.Record("share of random fio", ours / at_random);
  }
  unlink("offloadd-fio");
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) { return offloadd::RunBench(argc, argv, offloadd::MeasureNvme); }
