// A step on NVMe beside fio's mixed direct reads and writes, in the same folder.
//
// usage: nvme [PARAMETERS / 2^20 [FOLDER]]
#include <fstream>

#include "absl/strings/str_split.h"
#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

constexpr int kRounds = 9;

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

Status Measure(int64_t parameters, const char* folder) {
  if (chdir(folder) != 0) return SystemError(errno, folder);
  const TestDaemon daemon({.nvme_dir = "."});
  BareShard shard;
  RETURN_IF_ERROR(shard.Open(daemon.address(), parameters, wire::STORAGE_NVME));
  const std::vector<BFloat16> gradient = RandomValues(shard.plan.bucket_elements());
  const char* const settings[] = {"--rw=rw --bs=1536k --iodepth=16",
                                  "--rw=randrw --bs=1m --iodepth=64"};
  Samples fio[2], ratio[2], update, bytes;
  // The first rounds write each slot for the first time.
  for (int round = -2; round < kRounds; ++round) {
    double theirs[2];
    for (const int i : {0, 1}) {
      ASSIGN_OR_RETURN(theirs[i], RunFio(12 * parameters, settings[i]));
    }
    const double before = BytesMoved();
    RETURN_IF_ERROR(DeliverAndPrepare(shard, gradient, round + 3));
    const double at_commit = BytesMoved();
    ASSIGN_OR_RETURN(const double seconds, TimeUpdate(shard, round + 3));
    if (round < 0) continue;
    const double ours = (BytesMoved() - at_commit) / seconds;  // Without the read-ahead.
    bytes.Add((BytesMoved() - before) / static_cast<double>(parameters));
    update.Add(ours);
    for (const int i : {0, 1}) {
      fio[i].Add(theirs[i]);
      ratio[i].Add(ours / theirs[i]);
    }
  }
  unlink("offloadd-fio");
  absl::PrintF("%d bf16 parameters; medians (quartiles) of %d rounds\n", parameters, kRounds);
  absl::PrintF("a step moves %s bytes a parameter, at %s GB/s\n", bytes.Summary(),
               update.Summary(1e-9));
  for (const int i : {0, 1}) {
    absl::PrintF("fio %s: %s GB/s; share %s\n", settings[i], fio[i].Summary(1e-9),
                 ratio[i].Summary());
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  return offloadd::Finish(
      offloadd::Measure(offloadd::ParametersFrom(argc, argv), argc > 2 ? argv[2] : "/var/tmp"));
}
