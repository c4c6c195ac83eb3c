#include "proto/selection.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/text.h"
#include "kernels/scramble.h"
#include "proto/limits.h"

namespace offloadd {

StatusOr<Selection> Selection::Of(const wire::Tensor& tensor, std::span<const int64_t> ranges) {
  Selection selection;
  ASSIGN_OR_RETURN(selection.size_, CheckTensor(tensor));
  const auto refuse = [&] {
    return Invalid("the ranges of tensor ", Quoted(tensor.name()), " must be up to ", kMaxRanges,
                   " triples of a dimension, a begin and an end, which ascend within its shape");
  };
  if (ranges.empty()) return selection;
  if (ranges.size() % 3 != 0 || std::ssize(ranges) > 3 * kMaxRanges || selection.size_ == 0) {
    return refuse();
  }
  std::vector<Dimension>& dimensions = selection.dimensions_;
  for (size_t i = 0; i < ranges.size(); i += 3) {
    const int64_t dimension = ranges[i], begin = ranges[i + 1], end = ranges[i + 2];
    if (dimension < 0 || dimension >= tensor.shape_size()) return refuse();
    if (dimension + 1 < std::ssize(dimensions)) return refuse();
    dimensions.resize(dimension + 1);
    std::vector<Range>& own = dimensions.back().ranges;
    const Range last = own.empty() ? Range() : own.back();
    if (begin < last.end || end <= begin || end > tensor.shape(static_cast<int>(dimension))) {
      return refuse();
    }
    own.push_back({begin, end, last.before + last.end - last.begin});
  }
  int64_t stride = 1;
  selection.size_ = 1;
  for (int d = tensor.shape_size() - 1; d >= 0; --d) {
    int64_t selected = tensor.shape(d);
    if (d < std::ssize(dimensions)) {
      Dimension& own = dimensions[d];
      if (own.ranges.empty()) own.ranges.push_back({0, selected, 0});
      own.stride = stride;
      own.selected_stride = selection.size_;
      selected = own.ranges.back().before + own.ranges.back().end - own.ranges.back().begin;
    }
    stride *= tensor.shape(d);
    selection.size_ *= selected;
  }
  return selection;
}

Selection Selection::Of(const wire::Tensor& tensor, const wire::Segment& segment) {
  return *Of(tensor, std::span(segment.ranges().data(), segment.ranges_size()));
}

int64_t Selection::CountBefore(int64_t place) const {
  int64_t count = 0;
  for (const Dimension& dimension : dimensions_) {
    const int64_t index = place / dimension.stride;
    const auto after = std::ranges::upper_bound(dimension.ranges, index, {}, &Range::begin);
    if (after == dimension.ranges.begin()) return count;
    const Range& range = *std::prev(after);
    count += (range.before + std::min(index, range.end) - range.begin) * dimension.selected_stride;
    if (index >= range.end) return count;
    place %= dimension.stride;
  }
  return count + place;
}

// It counts through the indices, since a division for each run would slow the update of short rows.
void Selection::ForEachRun(int64_t first, int64_t count, RunVisitor visit) const {
  if (count <= 0) return;
  if (dimensions_.empty()) return visit(0, first, count);
  struct Position {
    std::vector<Range>::const_iterator range;
    int64_t index;
  };
  absl::InlinedVector<Position, 4> positions;
  int64_t start = 0;  // The place of the first element that has these indices.
  for (const Dimension& dimension : dimensions_) {
    const int64_t selected = first / dimension.selected_stride;
    const auto range =
        std::prev(std::ranges::upper_bound(dimension.ranges, selected, {}, &Range::before));
    positions.push_back({range, range->begin + selected - range->before});
    start += positions.back().index * dimension.stride;
    first %= dimension.selected_stride;
  }
  for (int64_t done = 0, skipped = first; done < count; skipped = 0) {
    int64_t passed = positions.back().range->end - positions.back().index;
    const int64_t length = std::min(passed * dimensions_.back().stride - skipped, count - done);
    visit(done, start + skipped, length);
    done += length;
    for (size_t d = positions.size(); passed > 0 && d-- > 0;) {
      auto& [range, index] = positions[d];
      const std::vector<Range>& ranges = dimensions_[d].ranges;
      const int64_t before = index;
      index += std::exchange(passed, 0);
      if (index == range->end) {
        if (++range == ranges.end()) {
          range = ranges.begin();
          passed = 1;
        }
        index = range->begin;
      }
      start += (index - before) * dimensions_[d].stride;
    }
  }
}

Status Selection::TryEachRun(int64_t first, int64_t count,
                             absl::FunctionRef<Status(int64_t, int64_t, int64_t)> visit) const {
  Status status;
  ForEachRun(first, count, [&](int64_t done, int64_t place, int64_t length) {
    if (status.ok()) status = visit(done, place, length);
  });
  return status;
}

// Where one run ends and another begins, the two terms cancel.
uint64_t Selection::Mark(int64_t first, int64_t count) const {
  uint64_t mark = 0;
  ForEachRun(first, count, [&](int64_t /*done*/, int64_t place, int64_t length) {
    mark += Scramble(place + length) - Scramble(place);
  });
  return mark;
}

uint64_t Selection::WholeMark(int64_t elements) { return Scramble(elements) - Scramble(0); }

}  // namespace offloadd
