// Compiles the CUDA kernels' own source as C++, for the simulation.
#include <atomic>
#include <cstring>

#include "tests/sim/simulation.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#undef __global__
#undef __device__
#undef __grid_constant__
#define __global__
#define __device__
#define __grid_constant__
// NOLINTEND(bugprone-reserved-identifier)

namespace {

thread_local uint3 blockIdx, threadIdx;

void atomicAdd(unsigned long long* sum, unsigned long long value) {
  std::atomic_ref(*sum) += value;
}

// Points each device pointer in a kernel's argument at the memory behind it.
template <typename Argument>
bool MakeReachable(Argument& argument) {
  char* bytes = reinterpret_cast<char*>(&argument);
  for (size_t at = 0; at + sizeof(void*) <= sizeof argument; at += sizeof(void*)) {
    void* word = nullptr;
    memcpy(&word, bytes + at, sizeof word);
    if (!offloadd::sim::IsDevicePointer(word)) continue;
    word = offloadd::sim::Backing(word, 1, offloadd::sim::CurrentDevice());
    if (word == nullptr) return false;
    memcpy(bytes + at, &word, sizeof word);
  }
  return true;
}

template <typename Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               Argument argument) {
  static_assert(sizeof argument <= 4096, "the limit on a kernel's arguments");
  offloadd::sim::CheckStream(config->stream, offloadd::sim::CurrentDevice());
  if (config->gridDim.x == 0 || config->blockDim.x > 1024)
    return offloadd::sim::Fail(cudaErrorInvalidConfiguration);
  offloadd::sim::Enqueue(config->stream,
                         [=, blocks = config->gridDim.x, threads = config->blockDim.x]() mutable {
                           if (!MakeReachable(argument)) return;
                           for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
                             for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
                               kernel(argument);
                           }
                         });
  return cudaSuccess;
}

}  // namespace

#include "kernels/move_cuda.cu"  // NOLINT(bugprone-suspicious-include)
