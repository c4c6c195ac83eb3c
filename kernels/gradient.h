// What happens to a gradient before the update: its norm, and its sum over backward passes.
#ifndef KERNELS_GRADIENT_H_
#define KERNELS_GRADIENT_H_

#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/undo.h"

namespace offloadd {

// Squares are exact in fp64 and are added in an order that is the same on every target. The result
// is finite if and only if every element is.
double SumSquares(const void* values, DType dtype, int64_t count);

// to[i] = from[i]. Safe to repeat, so it needs no undo record.
void WidenAll(const void* from, DType dtype, int64_t count, float* to);

// to[i] = from[i], rounded as the update rounds its weights.
void NarrowAll(const float* from, int64_t count, void* to, DType dtype);

// The gradients of one or two backward passes, in their order.
struct Passes {
  const void* first;
  const void* second = nullptr;
  DType dtype;
};

// Both add the passes one after the other, in fp32, and return the SumSquares of the new sum. The
// first leaves out the old sum, and so is safe to repeat.
double BeginSum(const Passes& passes, int64_t count, float* sum);
double AddToSum(const Passes& passes, int64_t count, float* sum, UndoRecord& undo);

}  // namespace offloadd

#endif  // KERNELS_GRADIENT_H_
