// The optimizers' updates, each in one pass over memory. Kernels own nothing, allocate nothing and
// cannot fail. Any number of threads may run them at once, on different arrays.
#ifndef KERNELS_UPDATE_H_
#define KERNELS_UPDATE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/undo.h"
#include "kernels/update_rules.h"

namespace offloadd {

struct UpdateSettings {
  Algorithm algorithm = Algorithm::kAdam;
  double lr = 1e-3;
  double beta1 = 0.9;  // Also SGD's momentum.
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled = true;      // AdamW. Otherwise decay is added to the gradient.
  double gradient_scale = 1;  // Loss scale, mean and clipping in one factor.
  int64_t step = 1;           // Counts from 1, this update included.
  bool bias_correction = true;
  bool nesterov = false;
  double dampening = 0;
  double lr_decay = 0, initial_sum = 0;  // Adagrad's.
};

// Arrays of `count` elements that do not overlap, each aligned to its element.
struct UpdateArrays {
  // The `length` elements from `first` on.
  UpdateArrays Part(StateSchema schema, int64_t first, int64_t length) const {
    return {schema.Advance(planes, first), accumulator == nullptr ? nullptr : accumulator + first,
            static_cast<char*>(slot) + first * SizeOf(slot_dtype), slot_dtype, length};
  }

  PlanePointers planes = {};           // Those of the rule's schema.
  const float* accumulator = nullptr;  // The gradient, or null if it is in the slot.
  void* slot = nullptr;                // Receives the new weights.
  DType slot_dtype = DType::kFloat32;
  int64_t count = 0;
};

// Scales the gradient, updates the planes as torch.optim does in fp32, and writes the
// master, rounded to nearest even, into the slot. Subnormal fp32 values count as zero. All targets
// with FMA give the same bits, however an array is split into calls.
//
// Returns the sum of the squares of this call's changes to the master, to about five digits.
double ApplyUpdate(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo);

// The same by a rule that need not be in the table. `settings.algorithm` is ignored.
double ApplyUpdate(const UpdateRuleRow& row, const UpdateSettings& settings,
                   const UpdateArrays& arrays, UndoRecord& undo);

// The instruction set that the kernels run on.
const char* SimdTargetName();

// Those that this CPU has, best first.
std::vector<std::string> SimdTargetNames();

// Call before any kernel. Returns false if `name`, in any letter case, is not among them.
bool ChooseSimdTarget(const std::string& name);

}  // namespace offloadd

#endif  // KERNELS_UPDATE_H_
