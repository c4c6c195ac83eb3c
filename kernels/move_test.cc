#include "kernels/move.h"

#include <cmath>

#include "kernels/test_arrays.h"

namespace offloadd {
namespace {

TEST(Float16, EveryValueSurvivesAndEveryMidpointGoesToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const int exponent = bits >> 10;
    const int mantissa = (bits & 0x3FF) + (exponent > 0 ? 1024 : 0);
    const float low = Widen(Float16{bits});
    ASSERT_EQ(low, std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 25));
    ASSERT_EQ(Narrow<Float16>(-low).bits, bits | 0x8000);
    const float middle = (low + Widen(Float16{static_cast<uint16_t>(bits + 1)})) / 2;
    ASSERT_EQ(Narrow<Float16>(middle).bits, bits + bits % 2);
    ASSERT_EQ(Narrow<Float16>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Narrow<Float16>(std::nextafter(middle, 1e9F)).bits, bits + 1);
  }
}

uint64_t Fingerprint(TestArray& x, DType dtype, int64_t count) {
  uint64_t hash = 0;
  MoveOnHost({x.data(), nullptr, count, &hash}, dtype, dtype);
  return hash;
}

TEST(MoveOnHost, ConvertsAndFingerprintsWhatItWrote) {
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      for (const int64_t count : {1, 33, 40001}) {
        TestArray source(from, count, 1);
        TestArray target(to, count, 3);
        TestArray expected(to, count);
        source.Randomize(count);
        for (int64_t i = 0; i < count; ++i) expected.Set(i, source.Get(i));
        uint64_t hash = 0;
        MoveOnHost({source.data(), target.data(), count, &hash}, from, to);
        EXPECT_EQ(target.bytes(), expected.bytes());
        EXPECT_EQ(hash, Fingerprint(expected, to, count));
      }
    }
  }
}

TEST(MoveOnHost, FingerprintSeesEditsAndSwaps) {
  for (const DType dtype : kAllDTypes) {
    TestArray x(dtype, 40001);
    x.Randomize(1);
    for (const int64_t at : {0, 1, 16384, 40000}) {
      const uint64_t before = Fingerprint(x, dtype, 40001);
      const float value = x.Get(at);
      x.Set(at, -value);
      const uint64_t negated = Fingerprint(x, dtype, 40001);
      x.Set(at, x.Get(5));
      x.Set(5, -value);
      EXPECT_NE(negated, before);
      EXPECT_NE(Fingerprint(x, dtype, 40001), negated);
    }
  }
}

TEST(MergeWeights, KeepsTheMastersPrecisionWhereAWeightWasNotEdited) {
  float master[] = {1.001F, 2.001F};
  const BFloat16 weights[] = {Narrow<BFloat16>(1), Narrow<BFloat16>(5)};
  EXPECT_EQ(MergeWeights(weights, DType::kBFloat16, 2, master), 1);
  EXPECT_EQ(master[0], 1.001F);
  EXPECT_EQ(master[1], 5);
}

}  // namespace
}  // namespace offloadd
