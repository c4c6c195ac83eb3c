#include "proto/selection.h"

#include <algorithm>
#include <random>

#include "gtest/gtest.h"

namespace offloadd {
namespace {

wire::Tensor TensorOfShape(const std::vector<int64_t>& shape) {
  wire::Tensor tensor;
  tensor.set_name("w");
  tensor.set_dtype(1);
  tensor.set_slot_dtype(1);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  return tensor;
}

StatusOr<Selection> Select(const std::vector<int64_t>& shape, const std::vector<int64_t>& ranges) {
  return Selection::Of(TensorOfShape(shape), ranges);
}

TEST(Selection, AgreesWithListingEachElement) {
  std::mt19937 draw(0);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int64_t> shape(draw() % 4), ranges, places = {0};
    int64_t elements = 1;
    for (int64_t d = 0; d < std::ssize(shape); ++d) {
      elements *= shape[d] = 1 + static_cast<int64_t>(draw() % 7);
      std::vector<int64_t> indices, longer;
      for (int64_t begin = 0, end = 0; begin < shape[d]; begin = end) {
        end = std::min<int64_t>(begin + 1 + static_cast<int64_t>(draw() % 3), shape[d]);
        if (draw() % 2 == 0) continue;
        ranges.insert(ranges.end(), {d, begin, end});
        for (int64_t i = begin; i < end; ++i) indices.push_back(i);
      }
      for (const int64_t place : places) {
        for (int64_t i = 0; i < shape[d]; ++i) {
          if (indices.empty() || std::ranges::count(indices, i) > 0) {
            longer.push_back(place * shape[d] + i);
          }
        }
      }
      places = longer;
    }
    const Selection selection = *Select(shape, ranges);
    ASSERT_EQ(selection.size(), std::ssize(places));
    const auto first = static_cast<int64_t>(draw() % places.size());
    std::vector<int64_t> found(places.begin(), places.begin() + first);
    selection.ForEachRun(first, selection.size() - first, [&](int64_t done, int64_t at, int64_t n) {
      EXPECT_EQ(first + done, std::ssize(found));
      for (int64_t i = 0; i < n; ++i) found.push_back(at + i);
    });
    ASSERT_EQ(found, places);
    for (int64_t place = 0; place <= elements; ++place) {
      ASSERT_EQ(selection.CountBefore(place),
                std::ranges::lower_bound(places, place) - places.begin());
    }
  }
}

TEST(Selection, MarksAddUpOnlyIfEachElementIsHeldOnce) {
  const Selection left = *Select({3, 4}, {1, 0, 2}), right = *Select({3, 4}, {1, 2, 4});
  EXPECT_EQ(left.Mark(0, 1) + left.Mark(1, 5) + right.Mark(0, 6), Selection::WholeMark(12));
  EXPECT_NE(2 * left.Mark(0, 6), Selection::WholeMark(12));
  EXPECT_NE(left.Mark(0, 6) + right.Mark(0, 5), Selection::WholeMark(12));
}

TEST(Selection, RefusesRangesThatDoNotAscendWithinTheShape) {
  const std::vector<int64_t> bad[] = {
      {0, 0},    {2, 0, 1},  {-1, 0, 1},         {0, 1, 1},
      {0, 0, 4}, {0, -1, 1}, {0, 0, 2, 0, 1, 3}, {1, 0, 1, 0, 0, 1}};
  for (const auto& ranges : bad) EXPECT_FALSE(Select({3, 4}, ranges).ok());
  EXPECT_FALSE(Select({3, 0}, {0, 0, 1}).ok());
}

}  // namespace
}  // namespace offloadd
