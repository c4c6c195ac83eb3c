// Where the elements of a rank's part lie in the whole tensor.
#ifndef PROTO_SELECTION_H_
#define PROTO_SELECTION_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/checks.h"

namespace offloadd {

// The elements of a tensor whose index in each dimension lies in one of that dimension's ranges.
// They are numbered in the order that they have in the tensor. A *place* is an element's number in
// the whole tensor, flattened by rows.
//
// It owns its data, and is thread-safe since it never changes.
class Selection {
 public:
  // Consecutive in the tensor. `done` counts the elements of the call that came before it.
  using RunVisitor = absl::FunctionRef<void(int64_t done, int64_t place, int64_t count)>;

  // `ranges` holds triples of a dimension, a begin and an end, which ascend and do not overlap. A
  // dimension that has none is selected whole.
  static StatusOr<Selection> Of(const wire::Tensor& tensor, std::span<const int64_t> ranges);

  // For a segment that has been checked against its tensor.
  static Selection Of(const wire::Tensor& tensor, const wire::Segment& segment);

  int64_t size() const { return size_; }

  // How many selected elements have a lower place.
  int64_t CountBefore(int64_t place) const;

  // In the calls below, the `count` elements from number `first` on must exist.
  void ForEachRun(int64_t first, int64_t count, RunVisitor visit) const;

  // The same, but it stops at a failure.
  Status TryEachRun(int64_t first, int64_t count,
                    absl::FunctionRef<Status(int64_t, int64_t, int64_t)> visit) const;

  // Added up over any stretches of any selections of a tensor, this gives WholeMark only if they
  // hold each element exactly once. The chance of a false match is 2^-64.
  uint64_t Mark(int64_t first, int64_t count) const;
  static uint64_t WholeMark(int64_t elements);

 private:
  struct Range {
    int64_t begin, end;
    int64_t before;  // The selected indices in earlier ranges.
  };
  struct Dimension {
    std::vector<Range> ranges;
    int64_t stride = 0, selected_stride = 0;
  };

  std::vector<Dimension> dimensions_;  // Up to the last that has ranges.
  int64_t size_ = 0;
};

}  // namespace offloadd

#endif  // PROTO_SELECTION_H_
