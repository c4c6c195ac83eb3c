// Trains bf16 layers through offloadd with CUDA and NCCL, a process for each GPU.
//
//   train_cuda [RANKS]
//
// Each layer's loss is its mean squared distance from the rank's number, so all weights should go
// to the mean of those numbers.
#include <cuda_bf16.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

#include "client/include/offload_cpp.h"

namespace {

constexpr int kLayers = 8;
constexpr int kSteps = 200;
constexpr int64_t kWidth = 1 << 20;

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

__global__ void Backward(const __nv_bfloat16* weights, float target, __nv_bfloat16* gradient) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  gradient[i] = 2 * (static_cast<float>(weights[i]) - target) / kWidth;
}

float Train(int device, int rank, ncclComm_t communicator) {
  cudaStream_t stream = nullptr;
  __nv_bfloat16* weights = nullptr;
  __nv_bfloat16* gradient = nullptr;  // One buffer serves every layer.
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  Check(cudaMalloc(&weights, kLayers * kWidth * 2));
  Check(cudaMalloc(&gradient, kWidth * 2));
  Check(cudaMemsetAsync(weights, 0, kLayers * kWidth * 2, stream));

  std::vector<std::string> names(kLayers);
  std::vector<offload_tensor> tensors(kLayers);
  for (int layer = 0; layer < kLayers; ++layer) {
    names[layer] = "layer" + std::to_string(layer);
    tensors[layer] = {.name = names[layer].c_str(),
                      .shape = &kWidth,
                      .dimensions = 1,
                      .dtype = OFFLOAD_BFLOAT16,
                      .weights = weights + layer * kWidth};
  }
  const offload_collective ranks = {.struct_size = sizeof ranks, .nccl_comm = communicator};
  offload::Job job({.device = OFFLOAD_CUDA,
                    .device_index = device,
                    .stream = stream,
                    .data_parallel = &ranks,
                    .bucket_elements = kWidth},
                   tensors);

  for (int step = 0; step < kSteps; ++step) {
    // A real forward pass runs each layer right after its wait, while later ones are still updated.
    for (int layer = 0; layer < kLayers; ++layer) job.Wait(layer, stream);
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      Backward<<<kWidth / 256, 256, 0, stream>>>(weights + layer * kWidth, rank + 1, gradient);
      job.Send(layer, gradient, OFFLOAD_BFLOAT16, stream);
    }
    job.Step({{.lr = 0.05, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-12}},
             {.max_grad_norm = 1, .stream = stream});
  }
  job.Synchronize();
  __nv_bfloat16 first;
  Check(cudaMemcpy(&first, weights, 2, cudaMemcpyDeviceToHost));
  return first;
}

int RunRank(int rank, int ranks, const int id_pipe[2]) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) return puts("skipped: there is no GPU") < 0;
  // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
  if (ranks > devices) setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  Check(cudaSetDevice(rank % devices));
  ncclUniqueId id;
  bool ok = rank == 0 ? ncclGetUniqueId(&id) == ncclSuccess
                      : read(id_pipe[0], &id, sizeof id) == sizeof id;
  for (int other = 1; rank == 0 && other < ranks; ++other)
    ok = ok && write(id_pipe[1], &id, sizeof id) == sizeof id;
  ncclComm_t communicator = nullptr;
  if (!ok || ncclCommInitRank(&communicator, ranks, id, rank) != ncclSuccess) {
    throw std::runtime_error("NCCL did not start: run with NCCL_DEBUG=WARN");
  }
  const float weight = Train(rank % devices, rank, communicator);
  printf("rank %d: weight %.2f, expected %.2f\n", rank, weight, (ranks + 1) / 2.0);
  ncclCommDestroy(communicator);
  return std::abs(weight - (ranks + 1) / 2.0) < 0.02 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  const int ranks = argc > 1 ? std::stoi(argv[1]) : 1;
  int id_pipe[2];
  if (ranks < 1 || pipe(id_pipe) != 0) throw std::runtime_error("usage: train_cuda [RANKS]");
  for (int rank = 1; rank < ranks; ++rank) {
    if (fork() != 0) continue;  // Before any CUDA call.
    close(id_pipe[1]);
    return RunRank(rank, ranks, id_pipe);
  }
  int failed = RunRank(0, ranks, id_pipe);
  for (int status = 0; wait(&status) > 0;) failed |= status;
  return failed != 0;
} catch (const std::exception& error) {
  (void)fprintf(stderr, "%s\n", error.what());
  return 1;
}
