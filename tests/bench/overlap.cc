// How much of the update a trainer waits for. Compute is SIMULATED by sleeping: 32 equal layers
// whose forward pass is as long as the update, and whose backward pass is twice that. Clipping is
// active. Built with WITH_CUDA, the weights are on a real GPU and the sleeps are on its stream.
#include <thread>

#include "offload_cpp.h"
#include "proto/host.h"
#include "tests/bench/common.h"
#include "tests/test_daemon.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace offloadd {
namespace {

constexpr int kRounds = 21;

#ifdef WITH_CUDA
struct Machine {
  static constexpr int kDevice = OFFLOAD_CUDA;
  static constexpr int kSpareCores = 2;  // For the trainer, the courier and the driver.
  static bool Present() { return cudaSetDevice(0) == cudaSuccess; }
  Machine() { cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); }
  static void* Copy(const std::vector<BFloat16>& values) {
    void* copy = nullptr;
    cudaMalloc(&copy, values.size() * 2);
    cudaMemcpy(copy, values.data(), values.size() * 2, cudaMemcpyDefault);
    cudaDeviceSynchronize();
    return copy;
  }
  void Compute() {
    cudaLaunchHostFunc(
        stream, [](void* time) { std::this_thread::sleep_for(*static_cast<Seconds*>(time)); },
        &layer_time);
  }
  void Synchronize() const { cudaStreamSynchronize(stream); }
  cudaStream_t stream = nullptr;
  Seconds layer_time{};
};
#else
struct Machine {
  static constexpr int kDevice = OFFLOAD_HOST;
  static constexpr int kSpareCores = 1;  // It does the copies that a GPU's engines would.
  static bool Present() { return true; }
  void* Copy(const std::vector<BFloat16>& values) { return copies.emplace_back(values).data(); }
  void Compute() const { std::this_thread::sleep_for(layer_time); }
  void Synchronize() const {}
  std::vector<std::vector<BFloat16> > copies;
  void* stream = nullptr;
  Seconds layer_time{};
};
#endif

class Trainer {
 public:
  Trainer(const TestDaemon& daemon, int64_t parameters)
      : count_(parameters / kLayers), job_(Open(daemon)) {}

  // Seconds from the end of backward to the end of the next forward pass.
  double Iterate(bool overlap) {
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      machine.Compute();
      machine.Compute();
      job_.Send(layer, gradient_, OFFLOAD_BFLOAT16, machine.stream);
    }
    machine.Synchronize();
    const Clock::time_point start = Clock::now();
    const offload_step_result result =
        job_.Step({{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}},
                  {.max_grad_norm = 1, .stream = machine.stream});
    if (result.grad_norm <= 1 || result.skipped != 0)
      throw std::runtime_error("the step was not clipped");
    if (!overlap) job_.Synchronize();
    Forward();
    return SecondsSince(start);
  }

  double Forward() {
    const Clock::time_point start = Clock::now();
    for (int layer = 0; layer < kLayers; ++layer) {
      job_.Wait(layer, machine.stream);
      machine.Compute();
    }
    machine.Synchronize();
    return SecondsSince(start);
  }

  double update_seconds() { return job_.LastStep().update_seconds; }

  Machine machine;

 private:
  offload::Job Open(const TestDaemon& daemon) {
    const std::vector<BFloat16> values = RandomValues(count_);
    gradient_ = machine.Copy(values);
    std::vector<std::string> names(kLayers);
    std::vector<offload_tensor> tensors(kLayers);
    for (int i = 0; i < kLayers; ++i) {
      names[i] = absl::StrCat("layer", i);
      tensors[i] = {.name = names[i].c_str(),
                    .shape = &count_,
                    .dimensions = 1,
                    .dtype = OFFLOAD_BFLOAT16,
                    .weights = machine.Copy(values)};
    }
    return {{.address = daemon.address(),
             .device = Machine::kDevice,
             .bucket_elements = std::min<int64_t>(count_, 1 << 23)},
            tensors};
  }

  const int64_t count_;
  void* gradient_ = nullptr;
  offload::Job job_;
};

void Measure(int64_t parameters, int threads) {
  const TestDaemon daemon({.threads = threads});
  Trainer trainer(daemon, parameters);
  Samples updates, forwards, overlapped, serial;
  for (int round = -3; round < kRounds; ++round) {
    const double without = trainer.Iterate(false);
    const double update = trainer.update_seconds();
    const double serial_forward = trainer.Forward();
    // Makes the forward pass, with the overshoot of its sleeps, as long as the update just was.
    Seconds& layer_time = trainer.machine.layer_time;
    layer_time = std::max(Seconds(0), layer_time + Seconds(update - serial_forward) / kLayers);
    const double forward = trainer.Forward();
    const double with = trainer.Iterate(true);
    if (round < 0) continue;
    updates.Add(update);
    forwards.Add(forward);
    overlapped.Add((with - forward) / update);
    serial.Add((without - serial_forward) / update);
  }
  absl::PrintF(
      "%d bf16 parameters on the %s, %d daemon threads; medians (quartiles) of %d rounds\n",
      parameters, Machine::kDevice == OFFLOAD_CUDA ? "GPU" : "host", threads, kRounds);
  absl::PrintF("update %s ms, simulated forward %s ms\n", updates.Summary(1e3),
               forwards.Summary(1e3));
  absl::PrintF("exposed, in %% of the update: with overlap %s, without %s\n",
               overlapped.Summary(100), serial.Summary(100));
}

}  // namespace
}  // namespace offloadd

// Arguments: parameters, then the daemon's threads.
int main(int argc, char** argv) try {
  using offloadd::Machine;
  if (!Machine::Present()) return puts("skipped: there is no GPU") < 0 ? 1 : 0;
  const int threads =
      argc > 2 ? std::stoi(argv[2]) : offloadd::UsableCpus("") - Machine::kSpareCores;
  offloadd::Measure(offloadd::ParametersFrom(argc, argv), std::max(threads, 1));
  return 0;
} catch (const std::exception& error) {
  return offloadd::Finish(absl::InternalError(error.what()));
}
