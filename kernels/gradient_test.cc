#include "kernels/gradient.h"

#include <cmath>

#include "kernels/test_arrays.h"

namespace offloadd {
namespace {

TEST(SumSquares, IsAccurateAndTheSameOnEveryTarget) {
  for (const DType dtype : kAllDTypes) {
    for (const int64_t count : kLengths) {
      TestArray x(dtype, count, count % 3);
      x.Randomize(count);
      long double exact = 0;
      for (int64_t i = 0; i < count; ++i) exact += static_cast<long double>(x.Get(i)) * x.Get(i);
      const double best = SumSquares(x.data(), dtype, count);
      EXPECT_NEAR(best, exact, 1e-14 * exact);
      ForEachTarget([&](int64_t) { EXPECT_EQ(SumSquares(x.data(), dtype, count), best); });
    }
  }
}

TEST(SumSquares, IsFiniteExactlyWhenEveryElementIs) {
  ForEachTarget([](int64_t) {
    for (const DType dtype : kAllDTypes) {
      for (int at = 0; at < 40; ++at) {
        TestArray x(dtype, 40);
        x.Set(at, dtype == DType::kFloat16 ? 65504 : 3e38F);
        EXPECT_TRUE(std::isfinite(SumSquares(x.data(), dtype, 40)));
        x.Set(at, at % 2 == 0 ? NAN : -INFINITY);
        EXPECT_FALSE(std::isfinite(SumSquares(x.data(), dtype, 40)));
      }
    }
  });
}

TEST(AddToSum, AddsInFp32OnEveryTarget) {
  ForEachTarget([](int64_t) {
    for (const DType dtype : kAllDTypes) {
      for (const int64_t count : kLengths) {
        TestArray first(dtype, count, 1);
        TestArray second(dtype, count, 2);
        TestArray sum(DType::kFloat32, count, 3);
        first.Randomize(1);
        second.Randomize(2);
        UndoRecord one = {}, two = {};
        const auto squares = [&] { return SumSquares(sum.data(), DType::kFloat32, count); };
        const Passes both = {first.data(), second.data(), dtype};
        const double begun = BeginSum(both, count, sum.floats());
        EXPECT_EQ(begun, squares());
        AddToSum({second.data(), nullptr, dtype}, count, sum.floats(), one);
        const double added = AddToSum(both, count, sum.floats(), two);
        EXPECT_EQ(added, squares());
        for (int64_t i = 0; i < count; ++i) {
          const float a = first.Get(i), b = second.Get(i);
          ASSERT_EQ(sum.Get(i), a + b + b + a + b);
        }
      }
    }
  });
}

TEST(AddToSum, AddsOnceWhenKilledInsideATileAndCalledAgain) {
  ForEachTarget([](int64_t) {
    TestArray gradient(DType::kBFloat16, 3000);
    TestArray sum(DType::kFloat32, 3000, 7);
    TestArray memory(DType::kFloat32, sizeof(UndoRecord) / 4);
    gradient.Randomize(1);
    const auto add = [&] {
      return AddToSum({gradient.data(), nullptr, DType::kBFloat16}, 3000, sum.floats(),
                      *static_cast<UndoRecord*>(memory.data()));
    };
    sum.DieOnWritingPage(1, add);
    EXPECT_EQ(add(), SumSquares(gradient.data(), DType::kBFloat16, 3000));
    for (int i = 0; i < 3000; ++i) ASSERT_EQ(sum.Get(i), gradient.Get(i)) << i;
  });
}

TEST(SumSquares, ReachesElementsPastTwoToThe31) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "too slow with every load checked";
#endif
  // Untouched private pages all read as one shared page of zeros, so this takes no memory.
  const int64_t count = (int64_t{1} << 31) + 33;
  void* memory = mmap(nullptr, count * 2, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  madvise(memory, count * 2, MADV_HUGEPAGE);
  static_cast<BFloat16*>(memory)[count - 1] = Narrow<BFloat16>(3);
  EXPECT_EQ(SumSquares(memory, DType::kBFloat16, count), 9);
  munmap(memory, count * 2);
}

}  // namespace
}  // namespace offloadd
