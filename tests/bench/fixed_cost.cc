// A whole step of a job of one small tensor through the C API: send, step, and wait for the
// weights. The daemon is the one that the library finds or starts.
#include "offload_cpp.h"
#include "tests/bench/common.h"

namespace offloadd {
namespace {

Status MeasureFixedCost(Bench& bench) {
  constexpr int64_t kCount = 1024;
  constexpr int kSteps = 200;
  std::vector<BFloat16> weights = RandomValues(kCount);
  const std::vector<BFloat16> gradient = weights;
  offload::Job job({.watch_weights = 1}, {{.name = "w",
                                           .shape = &kCount,
                                           .dimensions = 1,
                                           .dtype = OFFLOAD_BFLOAT16,
                                           .weights = weights.data()}});
  // While the trainer works, the other threads go to sleep.
  const auto mean_step = [&](Seconds work) {
    double seconds = 0;
    for (int step = 0; step < kSteps; ++step) {
      for (const Clock::time_point began = Clock::now(); Clock::now() - began < work;) continue;
      const Clock::time_point start = Clock::now();
      job.Send(0, gradient.data(), OFFLOAD_BFLOAT16);
      job.Step({{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}}, {.max_grad_norm = 1});
      job.Synchronize();
      seconds += SecondsSince(start);
    }
    return seconds / kSteps;
  };
  while (bench.NextRound(21)) {
    bench.Record("step", mean_step(Seconds(0)));
    bench.Record("step after 1 ms of work", mean_step(Seconds(1e-3)));
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  return offloadd::RunBench(argc, argv, offloadd::MeasureFixedCost);
}
