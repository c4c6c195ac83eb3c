// How long a GPU waits in a step: from the end of backward to the end of the next forward pass,
// less that pass. Compute is SIMULATED. The forward pass is as long as the update, backward is
// twice that, and each tensor takes its share by size, but for the first, an embedding, which takes
// none. Clipping is active, and the library looks for edits to the weights, as it does under
// PyTorch.
//
// The GPU is SIMULATED too, unless this is built WITH_CUDA. Also takes threads=N.
#include <thread>

#include "offload_cpp.h"
#include "tests/bench/common.h"
#include "tests/test_daemon.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

#include <deque>
#else
#include "tests/sim/paced_device.h"
#endif

namespace offloadd {
namespace {

#ifdef WITH_CUDA
class Gpu {
 public:
  Gpu() {
    if (cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) != cudaSuccess) {
      throw std::runtime_error("there is no GPU");
    }
  }
  void* stream() { return stream_; }
  static void* Copy(const BFloat16* values, int64_t count) {
    void* copy = nullptr;
    cudaMalloc(&copy, count * 2);
    cudaMemcpy(copy, values, count * 2, cudaMemcpyDefault);
    cudaDeviceSynchronize();
    return copy;
  }
  void Compute(double seconds) {
    cudaLaunchHostFunc(
        stream_, [](void* time) { std::this_thread::sleep_for(*static_cast<Seconds*>(time)); },
        &times_.emplace_back(seconds));
  }
  // Sets `when` once the work before it is over.
  void Mark(Clock::time_point& when) {
    cudaLaunchHostFunc(
        stream_, [](void* to) { *static_cast<Clock::time_point*>(to) = Clock::now(); }, &when);
  }
  void Synchronize() {
    cudaStreamSynchronize(stream_);
    times_.clear();
  }

 private:
  cudaStream_t stream_ = nullptr;
  std::deque<Seconds> times_;
};
#else
class Gpu {
 public:
  void* stream() { return &stream_; }
  static void* Copy(BFloat16* values, int64_t /*count*/) { return values; }
  void Compute(double seconds) { stream_.Queue(seconds); }
  void Mark(Clock::time_point& when) { when = stream_.Queue(0); }
  void Synchronize() { std::this_thread::sleep_until(stream_.over()); }

 private:
  sim::Pace stream_;
};
#endif

class Trainer {
 public:
  Trainer(const TestDaemon& daemon, const Bench& bench)
      : sizes_(bench.sizes()),
        computed_(std::max<int64_t>(bench.parameters() - sizes_[0], 1)),
        values_(RandomValues(std::ranges::max(sizes_))),
        gradient_(Gpu::Copy(values_.data(), std::ssize(values_))),
        job_(Open(daemon)) {}

  // Seconds from the end of backward to the end of the next forward pass.
  double Iterate(double forward_seconds, bool overlap) {
    Clock::time_point start;
    for (int64_t t = std::ssize(sizes_) - 1; t >= 0; --t) {
      Compute(t, 2 * forward_seconds);
      if (t == 0) gpu_.Mark(start);
      job_.Send(t, gradient_, OFFLOAD_BFLOAT16, gpu_.stream());
    }
    const offload_step_result result =
        job_.Step({{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}},
                  {.max_grad_norm = 1, .stream = gpu_.stream()});
    if (result.skipped != 0 || (result.grad_norm <= 1 && result.number > 1)) {
      throw std::runtime_error("the step was not clipped");
    }
    if (!overlap) job_.Synchronize();
    const Clock::time_point end = Forward(forward_seconds);
    return Seconds(end - start).count();
  }

  double TimeForward(double seconds) {
    const Clock::time_point start = Clock::now();
    return Seconds(Forward(seconds) - start).count();
  }

  double update_seconds() {
    job_.Synchronize();
    return job_.LastStep().update_seconds;
  }

 private:
  void Compute(int64_t tensor, double pass_seconds) {
    if (tensor > 0) gpu_.Compute(pass_seconds * sizes_[tensor] / computed_);
  }

  Clock::time_point Forward(double seconds) {
    for (int64_t t = 0; t < std::ssize(sizes_); ++t) {
      job_.Wait(t, gpu_.stream());
      Compute(t, seconds);
    }
    Clock::time_point end;
    gpu_.Mark(end);
    gpu_.Synchronize();
    return end;
  }

  offload::Job Open(const TestDaemon& daemon) {
    std::vector<std::string> names(sizes_.size());
    std::vector<offload_tensor> tensors(sizes_.size());
    for (size_t t = 0; t < sizes_.size(); ++t) {
      names[t] = absl::StrCat("tensor", t);
      tensors[t] = {.name = names[t].c_str(),
                    .shape = &sizes_[t],
                    .dimensions = 1,
                    .dtype = OFFLOAD_BFLOAT16,
                    .weights = Gpu::Copy(values_.data(), sizes_[t])};
    }
    return {{.address = daemon.address(), .device = OFFLOAD_CUDA, .watch_weights = 1}, tensors};
  }

  const std::vector<int64_t> sizes_;
  const int64_t computed_;
  Gpu gpu_;
  std::vector<BFloat16> values_;
  void* const gradient_;
  offload::Job job_;
};

Status MeasureStall(Bench& bench) {
  const TestDaemon daemon({.threads = bench.Number("threads", 0)});
  Trainer trainer(daemon, bench);
  for (double update = 0; bench.NextRound(21);) {
    const double without = trainer.Iterate(update, false) - trainer.TimeForward(update);
    update = trainer.update_seconds();
    const double forward = trainer.TimeForward(update);
    const double stall = trainer.Iterate(update, true) - forward;
    bench.Record("forward", forward);
    bench.Record("stall", stall);
    bench.Record("stall without overlap", without);
    bench.Record("stall over the update", stall / trainer.update_seconds());
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) { return offloadd::RunBench(argc, argv, offloadd::MeasureStall); }
