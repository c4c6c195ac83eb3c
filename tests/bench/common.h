// What the benchmarks share. Each prints medians of interleaved rounds, since the machine's
// bandwidth drifts and only ratios within one run mean anything.
#ifndef TESTS_BENCH_COMMON_H_
#define TESTS_BENCH_COMMON_H_

#include <algorithm>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/status.h"
#include "kernels/dtype.h"

namespace offloadd {

// Arguments are NAME=VALUE. All benchmarks take these:
//   tensors=COUNTxSIZE,...  in forward order (default: 32x4194304)
//   turns=1                 print each round as a line of JSON, and wait for a line before the next
class Bench {
 public:
  Bench(int argc, char** argv) {
    for (int i = 1; i < argc; ++i)
      arguments_.insert(absl::StrSplit(argv[i], absl::MaxSplits('=', 1)));
    for (const absl::string_view run : absl::StrSplit(Text("tensors", "32x4194304"), ',')) {
      const std::pair<std::string, std::string> parts = absl::StrSplit(run, 'x');
      sizes_.insert(sizes_.end(), std::stoll(parts.first), std::stoll(parts.second));
    }
  }

  std::string Text(const std::string& name, const std::string& fallback = "") const {
    return arguments_.contains(name) ? arguments_.at(name) : fallback;
  }
  int Number(const std::string& name, int fallback) const {
    return std::stoi(Text(name, std::to_string(fallback)));
  }
  const std::vector<int64_t>& sizes() const { return sizes_; }
  int64_t parameters() const { return std::reduce(sizes_.begin(), sizes_.end()); }

  // The first `kWarmUp` rounds do not count. After the last it prints the medians.
  bool NextRound(int rounds) {
    if (++round_ <= kWarmUp) return true;
    if (Number("turns", 0) != 0) {
      std::cout << "{" << std::exchange(line_, "") << "}" << std::endl;
      return static_cast<bool>(std::getline(std::cin, ignored_));
    }
    if (round_ <= kWarmUp + rounds) return true;
    absl::PrintF("medians (quartiles) of %d rounds; times are in seconds\n", rounds);
    for (auto& [name, values] : samples_) {
      std::ranges::sort(values);
      const size_t n = values.size();
      absl::PrintF("%-34s %.4g (%.4g to %.4g)\n", name, values[n / 2], values[n / 4],
                   values[n * 3 / 4]);
    }
    return false;
  }

  void Record(const std::string& name, double value) {
    if (round_ <= kWarmUp) return;
    samples_[name].push_back(value);
    absl::StrAppend(&line_, line_.empty() ? "" : ", ", "\"", name, "\": ", value);
  }

 private:
  static constexpr int kWarmUp = 3;

  std::map<std::string, std::string> arguments_;
  std::vector<int64_t> sizes_;
  int round_ = 0;
  std::string line_, ignored_;
  std::map<std::string, std::vector<double>> samples_;
};

inline int RunBench(int argc, char** argv, Status (*measure)(Bench&)) {
  Status status;
  try {
    Bench bench(argc, argv);
    status = measure(bench);
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
  return status.ok() ? 0 : 1;
}

inline std::vector<BFloat16> RandomValues(int64_t count) {
  std::minstd_rand random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = Narrow<BFloat16>(uniform(random));
  return values;
}

}  // namespace offloadd

#endif  // TESTS_BENCH_COMMON_H_
