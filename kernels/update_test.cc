#include "kernels/update.h"

#include <cmath>
#include <limits>

#include "kernels/test_arrays.h"

namespace offloadd {
namespace {

struct State {
  State(DType dtype, int64_t count, int64_t shift)
      : master(DType::kFloat32, count, shift),
        m(DType::kFloat32, count, 2 * shift),
        v(DType::kFloat32, count, 3 * shift),
        slot(dtype, count, shift),
        arrays{{master.data(), m.data(), v.data()}, nullptr, slot.data(), dtype, count} {
    master.Randomize(1);
    slot.Randomize(2);
  }
  void Update(const UpdateSettings& settings) const {
    UndoRecord undo = {};
    ApplyUpdate(settings, arrays, undo);
  }
  auto bytes() const { return std::vector{master.bytes(), m.bytes(), v.bytes(), slot.bytes()}; }

  TestArray master, m, v, slot;
  UpdateArrays arrays;
};

// The textbook's formulas in fp64.
struct Reference {
  void Update(const UpdateSettings& s, double gradient) {
    const double g = gradient * s.gradient_scale + (s.decoupled ? 0 : s.weight_decay * p);
    if (s.decoupled) p -= s.lr * s.weight_decay * p;
    m = s.beta1 * m + (1 - s.beta1) * g;
    v = s.beta2 * v + (1 - s.beta2) * g * g;
    const double m_hat = m / (1 - std::pow(s.beta1, s.step));
    const double v_hat = v / (1 - std::pow(s.beta2, s.step));
    p -= s.lr * m_hat / (std::sqrt(v_hat) + s.eps);
  }
  double p = 0, m = 0, v = 0;
};

void ExpectFollowsReference(DType dtype, int64_t count, bool decoupled) {
  State state(dtype, count, count % 5);
  std::vector<Reference> reference(count);
  for (int64_t i = 0; i < count; ++i) reference[i].p = state.master.Get(i);
  UpdateSettings settings{
      .lr = 0.01, .eps = 1e-3, .weight_decay = 0.1, .decoupled = decoupled, .gradient_scale = 0.3};
  for (; settings.step <= 3; ++settings.step) {
    state.slot.Randomize(10 + settings.step);
    for (int64_t i = 0; i < count; ++i) reference[i].Update(settings, state.slot.Get(i));
    state.Update(settings);
  }
  TestArray rounded(dtype, count);
  for (int64_t i = 0; i < count; ++i) {
    ASSERT_NEAR(state.master.Get(i), reference[i].p, 2e-6);
    ASSERT_NEAR(state.m.Get(i), reference[i].m, 1e-7);
    ASSERT_NEAR(state.v.Get(i), reference[i].v, 1e-9);
    rounded.Set(i, state.master.Get(i));
  }
  EXPECT_EQ(state.slot.bytes(), rounded.bytes());
}

TEST(Adam, FollowsFp64OnEveryTargetTypeLengthAndAlignment) {
  ForEachTarget([](int64_t) {
    for (const DType dtype : kAllDTypes) {
      for (const int64_t count : kLengths) {
        ExpectFollowsReference(dtype, count, true);
        ExpectFollowsReference(dtype, count, false);
      }
    }
  });
}

TEST(Adam, TargetsWithFmaAndAnySplitGiveTheSameBits) {
  for (const DType dtype : kAllDTypes) {
    State whole(dtype, 1001, 0);
    whole.Update({.weight_decay = 0.1});
    ForEachTarget([&](int64_t target) {
      if (HWY_ARCH_X86 && target > HWY_AVX2) return;
      State split(dtype, 1001, 1);
      for (const auto& [at, count] : {std::pair{0, 13}, {13, 500}, {513, 488}}) {
        UndoRecord undo = {};
        ApplyUpdate({.weight_decay = 0.1}, split.arrays.Part(StateSchema(kAdamPlanes), at, count),
                    undo);
      }
      EXPECT_EQ(split.bytes(), whole.bytes());
    });
  }
}

// The sum is of a run on x86-64, so on another architecture this compares the two.
TEST(Adam, GivesTheSameBitsOnEveryArchitecture) {
  ASSERT_TRUE(!HWY_ARCH_ARM || SimdTargetName() == std::string("NEON"));
  if (HWY_ARCH_X86 && hwy::SupportedAndGeneratedTargets()[0] > HWY_AVX2) GTEST_SKIP() << "no FMA";
  uint32_t sum = 0;
  for (const DType dtype : kAllDTypes) {
    State state(dtype, 1001, 0);
    for (int i = 0; i < 1001; ++i) state.master.Set(i, static_cast<float>(i - 500) / 97);
    for (int step = 1; step <= 3; ++step) {
      for (int i = 0; i < 1001; ++i) state.slot.Set(i, static_cast<float>(i * step % 41 - 20) / 13);
      state.Update({.weight_decay = 0.1, .gradient_scale = 0.3, .step = step});
    }
    for (const auto& array : state.bytes()) {
      for (const char byte : array) sum = sum * 31 + static_cast<uint8_t>(byte);
    }
  }
  EXPECT_EQ(sum, 3597864767U);
}

TEST(OneState, TakesTwoKnownStepsOnEveryTargetAndHasNoSecondState) {
  const struct {
    UpdateSettings settings;
    float master, state;
  } cases[] = {
      {{.algorithm = Algorithm::kSgd, .beta1 = 0.5, .dampening = 0.25}, 1 - 1.5 + 0.75, -1.5},
      {{.algorithm = Algorithm::kSgd, .beta1 = 0.5, .nesterov = true}, 1 - 2.25 + 2.625, -2.5},
      {{.algorithm = Algorithm::kAdagrad, .eps = 0, .lr_decay = 1}, 1 - 0.5 + 0.2, 25},
      {{.algorithm = Algorithm::kLion, .beta1 = 0.9, .beta2 = 0.5}, 1 - 0.5 - 0.5, -1.25},
  };
  ForEachTarget([&](int64_t) {
    for (auto [settings, master, expected] : cases) {
      State state(DType::kFloat16, 41, 1);
      state.arrays.planes[2] = nullptr;
      settings.lr = 0.5;
      for (int i = 0; i < 41; ++i) state.master.Set(i, 1);
      for (const float gradient : {3, -4}) {
        for (int i = 0; i < 41; ++i) state.slot.Set(i, gradient);
        state.Update(settings);
        ++settings.step;
      }
      for (int i = 0; i < 41; ++i) {
        ASSERT_NEAR(state.master.Get(i), master, 1e-6);
        ASSERT_EQ(state.m.Get(i), expected);
      }
    }
  });
}

TEST(Adam, AnAccumulatorGivesTheBitsOfTheSameGradientInTheSlot) {
  ForEachTarget([](int64_t) {
    State direct(DType::kBFloat16, 77, 0);
    State accumulated(DType::kBFloat16, 77, 0);
    TestArray sum(DType::kFloat32, 77, 3);
    for (int i = 0; i < 77; ++i) sum.Set(i, direct.slot.Get(i));
    accumulated.slot.Randomize(99);
    accumulated.arrays.accumulator = sum.floats();
    direct.Update({});
    accumulated.Update({});
    EXPECT_EQ(direct.bytes(), accumulated.bytes());
  });
}

TEST(Adam, RoundsWeightsToNearestEven) {
  const float inf = std::numeric_limits<float>::infinity();
  const struct {
    DType dtype;
    float master, weight;
  } cases[] = {
      {DType::kBFloat16, FloatOfBits(0x3F80FFFF), FloatOfBits(0x3F810000)},
      {DType::kBFloat16, FloatOfBits(0x3F808000), FloatOfBits(0x3F800000)},
      {DType::kBFloat16, FloatOfBits(0xBF818000), FloatOfBits(0xBF820000)},
      {DType::kBFloat16, FloatOfBits(0x7F7FFFFF), inf},
      {DType::kBFloat16, FloatOfBits(0x7FFFFFFF), NAN},
      {DType::kFloat16, 2049, 2048},
      {DType::kFloat16, 2051, 2052},
      {DType::kFloat16, 65519, 65504},
      {DType::kFloat16, 65520, inf},
      {DType::kFloat16, 0x3p-25F, 0x1p-23F},
      {DType::kFloat16, NAN, NAN},
  };
  ForEachTarget([&](int64_t) {
    for (const auto& c : cases) {
      State state(c.dtype, 1, 0);
      state.master.Set(0, c.master);
      state.Update({.lr = 0});
      const float weight = state.slot.Get(0);
      EXPECT_TRUE(std::isnan(c.weight) ? std::isnan(weight) : weight == c.weight) << c.master;
    }
  });
}

TEST(Adam, MomentsOfAnIdleWeightReachZeroInsteadOfStayingSubnormal) {
  State state(DType::kFloat32, 1, 0);
  state.v.Set(0, 2e-38F);
  state.slot.Set(0, 0);
  state.Update({.beta2 = 0.5});
  EXPECT_EQ(state.v.Get(0), 0);
}

TEST(Adam, FinishesWithTheSameBitsAfterBeingKilledInsideATile) {
  ForEachTarget([](int64_t) {
    // With 4100 elements the fault lands in the partial tile at the end.
    for (const auto& [count, page] :
         {std::pair{9000, 2}, {4100, 2}, {9000, 0}, {9001, 1}, {4101, 2}}) {
      const UpdateSettings settings = {.algorithm =
                                           count % 2 == 0 ? Algorithm::kAdam : Algorithm::kLion};
      State calm(DType::kBFloat16, count, count % 3 == 0 ? 7 : 0);
      State killed(DType::kBFloat16, count, count % 3 == 0 ? 7 : 0);
      TestArray memory(DType::kFloat32, sizeof(UndoRecord) / 4);
      auto& undo = *static_cast<UndoRecord*>(memory.data());
      calm.Update(settings);
      killed.slot.DieOnWritingPage(page, [&] { ApplyUpdate(settings, killed.arrays, undo); });
      ASSERT_NE(killed.bytes(), calm.bytes());
      ApplyUpdate(settings, killed.arrays, undo);
      EXPECT_EQ(killed.bytes(), calm.bytes());
    }
  });
}

}  // namespace
}  // namespace offloadd
