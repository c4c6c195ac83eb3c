// The optimizers' updates, each in one pass over memory. Kernels own nothing, allocate nothing and
// cannot fail. Any number of threads may run them at once, on different arrays.
#ifndef KERNELS_UPDATE_H_
#define KERNELS_UPDATE_H_

#include <cstdint>
#include <span>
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
  StateFormat format = StateFormat::kFloat32;
  bool averaged = false;
  double average_decay = 0;
  // Of the whole tensor. With `step` and an element's place, it decides how that is rounded.
  int64_t tensor_elements = 0;
};

// Elements whose places are consecutive. It begins where the one before it ends.
struct PlaceRun {
  int64_t end;    // The number of the first element after it.
  int64_t shift;  // From an element's number to its place.
};

// Arrays of `count` elements that do not overlap, each aligned to its element.
struct UpdateArrays {
  // The `length` elements from `first` on.
  UpdateArrays Part(StateSchema schema, int64_t first, int64_t length) const;

  PlanePointers planes = {};           // Those of the rule's schema.
  const float* accumulator = nullptr;  // The gradient, if it is a sum.
  void* slot = nullptr;                // Has the gradient unless another array does.
  DType slot_dtype = DType::kFloat32;
  int64_t count = 0;
  void* spare = nullptr;       // The gradient, if it has been moved out of the slot.
  bool writes_weights = true;  // Into the slot.
  // The number of the first element. Without `runs`, an element's number is its place in the whole
  // tensor, flattened by rows.
  int64_t place = 0;
  std::span<const PlaceRun> runs;  // They ascend, and the last one ends at INT64_MAX.
};

inline bool GradientIsInSlot(const UpdateArrays& arrays) {
  return arrays.accumulator == nullptr && arrays.spare == nullptr;
}
inline bool OverwritesGradient(const UpdateArrays& arrays) {
  return arrays.writes_weights && GradientIsInSlot(arrays);
}

// Scales the gradient, updates the states as torch.optim does in fp32, and writes the stored
// master, rounded to nearest even, into the slot. A state that is stored in fewer bits is rounded
// stochastically. Subnormal fp32 values count as zero. All targets with FMA give the same bits,
// however an array is split into calls.
//
// Returns the sum of the squares of this call's changes to the master, to about five digits.
double ApplyUpdate(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo);

// The same by a rule that need not be in the table. `settings.algorithm` is ignored.
double ApplyUpdate(const UpdateRuleRow& row, const UpdateSettings& settings,
                   const UpdateArrays& arrays, UndoRecord& undo);

inline constexpr double kLargestForecastEps = 1e30;

// The 16-bit weights that an update would give, for every gradient scale in a window.
struct Forecast {
  UpdateSettings settings;   // Its gradient_scale is the end of the window that is nearer to zero.
  double far_scale = 0;      // The other end, which has the same sign.
  std::span<uint32_t> list;  // Receives all that it takes to decide the other weights later.

  size_t list_words = 0;    // How much of the list is used.
  bool overflowed = false;  // The list was too short or eps too large, so it is of no use.
};

// Does up to three things in one pass. `slot_dtype` has 16 bits.
//  1. With `lagging`, it applies that earlier step, whose gradient is in `arrays.spare`.
//  2. With `arrays.spare`, it moves the new gradient there from the slot. Otherwise the new
//     gradient is the accumulator.
//  3. With `forecast`, it puts in the slot each weight that is the same all over the window, and
//     lists the others. That changes no state.
//
// Returns what ApplyUpdate does for the first. After a kill, call it again without `forecast`.
double ApplyAndForecast(const UpdateRule& rule, const UpdateSettings* lagging, Forecast* forecast,
                        const UpdateArrays& arrays, UndoRecord& undo);

// Puts the listed weights in the slot, which then holds what ApplyUpdate would have put there.
// `settings` must be the forecast's, with a scale in its window. It reads no other array.
void CompleteForecast(const UpdateSettings& settings, std::span<const uint32_t> list,
                      const UpdateArrays& arrays);

// Moves the average towards the master as ApplyUpdate does, for a tensor that has no gradient.
void AdvanceAverage(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo);

// What one of the functions above asks of an UpdateKernel.
struct KernelTask {
  enum class Kind { kUpdate, kForecast, kComplete };
  Kind kind;
  StateFormat format;
  bool averaged;
  const UpdateSettings* settings = nullptr;
  Forecast* forecast = nullptr;
  std::span<const uint32_t> list;
};

// The instruction set that the kernels run on.
const char* SimdTargetName();

// Those that this CPU has, best first.
std::vector<std::string> SimdTargetNames();

// Call before any kernel. Returns false if `name`, in any letter case, is not among them.
bool ChooseSimdTarget(const std::string& name);

}  // namespace offloadd

#endif  // KERNELS_UPDATE_H_
