#include <algorithm>
#include <type_traits>

#include "kernels/move_cuda.h"

namespace offloadd {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 8;  // Elements that a thread moves at once: 16 or 32 bytes.
constexpr int64_t kBlockElements = int64_t{kThreads} * kLanes * 4;

// Travels as the kernel's argument, which may take 4 KiB.
struct Batch {
  static constexpr int kCapacity = 64;
  Move moves[kCapacity];
  int64_t end_block[kCapacity];  // Blocks before this one belong to this move or an earlier one.
};

template <typename T>
struct alignas(16) Lanes {
  T values[kLanes];
};

template <typename To, typename From>
__device__ To Convert(From x) {
  if constexpr (std::is_same_v<From, To>) {
    return x;
  } else {
    return Narrow<To>(Widen(x));
  }
}

template <typename T>
__device__ uint64_t Hash(T x, int64_t index) {
  return uint64_t{BitsOf(x)} * FingerprintFactor(static_cast<uint32_t>(index));
}

template <typename From, typename To>
__global__ void MoveKernel(const __grid_constant__ Batch batch) {
  int which = 0;
  while (blockIdx.x >= batch.end_block[which]) ++which;
  const Move move = batch.moves[which];
  const int64_t block = blockIdx.x - (which == 0 ? 0 : batch.end_block[which - 1]);
  const int64_t begin = block * kBlockElements;
  const int64_t end = begin + kBlockElements < move.count ? begin + kBlockElements : move.count;
  const auto* from = static_cast<const From*>(move.from);
  auto* to = static_cast<To*>(move.to);

  const bool aligned =
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 == 0;
  const int64_t wide_end = aligned ? end - end % kLanes : begin;
  uint64_t hash = 0;
  for (int64_t i = begin + int64_t{threadIdx.x} * kLanes; i < wide_end;
       i += int64_t{kThreads} * kLanes) {
    const Lanes<From> in = *reinterpret_cast<const Lanes<From>*>(from + i);
    Lanes<To> out;
    for (int lane = 0; lane < kLanes; ++lane) {
      out.values[lane] = Convert<To>(in.values[lane]);
      hash += Hash(out.values[lane], i + lane);
    }
    if (to != nullptr) *reinterpret_cast<Lanes<To>*>(to + i) = out;
  }
  for (int64_t i = wide_end + threadIdx.x; i < end; i += kThreads) {
    const To out = Convert<To>(from[i]);
    hash += Hash(out, i);
    if (to != nullptr) to[i] = out;
  }

  if (move.fingerprint == nullptr) return;
#ifdef __CUDA_ARCH__
  for (int step = 16; step > 0; step /= 2) hash += __shfl_down_sync(~0U, hash, step);
  if (threadIdx.x % 32 != 0) return;
#endif
  atomicAdd(reinterpret_cast<unsigned long long*>(move.fingerprint), hash);
}

template <typename From, typename To>
cudaError_t Launch(std::span<const Move> moves, cudaStream_t stream) {
  for (size_t first = 0; first < moves.size(); first += Batch::kCapacity) {
    Batch batch = {};
    int64_t blocks = 0;
    for (size_t i = 0; i < std::min<size_t>(Batch::kCapacity, moves.size() - first); ++i) {
      batch.moves[i] = moves[first + i];
      blocks += (batch.moves[i].count + kBlockElements - 1) / kBlockElements;
      batch.end_block[i] = blocks;
    }
    if (blocks == 0) continue;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(kThreads);
    config.stream = stream;
    const cudaError_t error = cudaLaunchKernelEx(&config, MoveKernel<From, To>, batch);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t MoveOnCuda(std::span<const Move> moves, DType from, DType to, cudaStream_t stream) {
  return WithType(from, [&](auto source) {
    return WithType(
        to, [&](auto target) { return Launch<decltype(source), decltype(target)>(moves, stream); });
  });
}

}  // namespace offloadd
