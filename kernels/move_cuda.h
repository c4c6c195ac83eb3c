#ifndef KERNELS_MOVE_CUDA_H_
#define KERNELS_MOVE_CUDA_H_

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/move.h"

namespace offloadd {

// Queues `moves` on `stream`, many to a launch. All their pointers are device pointers.
cudaError_t MoveOnCuda(std::span<const Move> moves, DType from, DType to, cudaStream_t stream);

}  // namespace offloadd

#endif  // KERNELS_MOVE_CUDA_H_
