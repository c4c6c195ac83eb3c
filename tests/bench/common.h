// What the benchmarks share. Each prints medians of interleaved rounds, since the machine's
// bandwidth drifts and only ratios within one run mean anything.
#ifndef TESTS_BENCH_COMMON_H_
#define TESTS_BENCH_COMMON_H_

#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/dtype.h"
#include "proto/clock.h"
#include "proto/status.h"

namespace offloadd {

inline constexpr int kLayers = 32;

// The first argument, in units of 2^20 parameters.
inline int64_t ParametersFrom(int argc, char** argv) {
  return std::max<int64_t>(argc > 1 ? strtoll(argv[1], nullptr, 10) : 128, 1) << 20;
}

inline int Finish(const Status& status) {
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
  return status.ok() ? 0 : 1;
}

class Samples {
 public:
  void Add(double value) { values_.insert(std::ranges::upper_bound(values_, value), value); }
  double median() const { return values_[values_.size() / 2]; }

  // "median (lower quartile to upper quartile)"
  std::string Summary(double factor = 1) const {
    return absl::StrFormat("%.2f (%.2f to %.2f)", median() * factor,
                           values_[values_.size() / 4] * factor,
                           values_[values_.size() * 3 / 4] * factor);
  }

 private:
  std::vector<double> values_;
};

inline std::vector<BFloat16> RandomValues(int64_t count) {
  std::minstd_rand random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = Narrow<BFloat16>(uniform(random));
  return values;
}

}  // namespace offloadd

#endif  // TESTS_BENCH_COMMON_H_
