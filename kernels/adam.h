// The Adam update, in one pass over memory.
#ifndef KERNELS_ADAM_H_
#define KERNELS_ADAM_H_

#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/undo.h"

namespace offloadd {

struct AdamSettings {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled = true;      // AdamW. Otherwise decay is added to the gradient.
  double gradient_scale = 1;  // Loss scale, mean and clipping in one factor.
  int64_t step = 1;           // Counts from 1, this update included.
};

// Arrays of `count` elements that do not overlap, each aligned to its element.
struct AdamArrays {
  float* master = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  const float* accumulator = nullptr;  // The gradient, or null if it is in the slot.
  void* slot = nullptr;                // Receives the new weights.
  DType slot_dtype = DType::kFloat32;
  int64_t count = 0;
};

// Scales the gradient, updates master and moments as torch.optim.AdamW does in fp32, and writes the
// master, rounded to nearest even, into the slot. Subnormal fp32 values count as zero. All targets
// with FMA give the same bits, however an array is split into calls.
void AdamUpdate(const AdamSettings& settings, const AdamArrays& arrays, UndoRecord& undo);

// The instruction set that the kernels run on.
const char* SimdTargetName();

}  // namespace offloadd

#endif  // KERNELS_ADAM_H_
