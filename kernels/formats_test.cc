#include <numeric>

#include "kernels/test_state.h"

namespace offloadd {
namespace {

void TakeSteps(TestState& state, UpdateSettings settings, int steps) {
  for (settings.step = 1; settings.step <= steps; ++settings.step) {
    state.DrawGradients(settings.step);
    state.Update(settings);
  }
}

double RelativeError(const std::vector<float>& values, const std::vector<float>& reference,
                     const std::vector<float>& origin) {
  double error = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - reference[i], 2);
    size += std::pow(reference[i] - origin[i], 2);
  }
  return std::sqrt(error / size);
}

TEST(Formats, StayNearFp32ForEveryRule) {
  constexpr int64_t kCount = 2000;
  for (const UpdateRule& variant : kRuleVariants) {
    if (variant.format == StateFormat::kFloat32 || variant.averaged) continue;
    const UpdateSettings wide = SettingsOf(RuleOf(variant.algorithm));
    TestState exact(wide, DType::kFloat32, kCount),
        small(SettingsOf(variant), DType::kFloat32, kCount);
    const std::vector<float> start = exact.Decoded(0), zeros(kCount);
    TakeSteps(exact, wide, 60);
    TakeSteps(small, SettingsOf(variant), 60);
    SCOPED_TRACE(testing::Message() << variant.name << " " << NameOf(variant.format));
    for (int state = 0; state < variant.states.size(); ++state) {
      const double error =
          RelativeError(small.Decoded(state), exact.Decoded(state), state == 0 ? start : zeros);
      EXPECT_GT(error, 0);
      EXPECT_LT(error, 0.05) << "state " << state;
    }
    EXPECT_EQ(std::vector(small.slot.floats(), small.slot.floats() + kCount), small.Decoded(0));
  }
}

TEST(Formats, GiveTheSameBitsOnTargetsWithFmaAndForAnySplit) {
  for (const UpdateRule& variant : kRuleVariants) {
    UpdateSettings settings = SettingsOf(variant);
    TestState whole(settings, DType::kBFloat16, 1001);
    TakeSteps(whole, settings, 3);
    ForEachTarget([&](int64_t target) {
      if (HWY_ARCH_X86 && target > HWY_AVX2) return;
      TestState split(settings, DType::kBFloat16, 1001);
      for (settings.step = 1; settings.step <= 3; ++settings.step) {
        split.DrawGradients(settings.step);
        for (const auto& [at, count] : {std::pair{0, 13}, {13, 500}, {513, 488}}) {
          UndoRecord undo = {};
          ApplyUpdate(settings, split.arrays.Part(variant.schema, at, count), undo);
        }
      }
      EXPECT_EQ(split.state_bytes(), whole.state_bytes());
      EXPECT_EQ(split.slot.bytes(), whole.slot.bytes());
    });
  }
}

TEST(Formats, RoundEachRunOfAStridedPartAsAtItsPlaceInTheWholeTensor) {
  constexpr int64_t kCount = 1001;
  uint32_t seed = 0;
  ForEachTarget([&](int64_t) {
    for (const UpdateRule& variant : kRuleVariants) {
      const UpdateSettings settings = SettingsOf(variant);
      TestState strided(settings, DType::kBFloat16, kCount),
          apart(settings, DType::kBFloat16, kCount);
      const std::vector<PlaceRun> runs = DrawRuns(kCount, ++seed);
      strided.arrays.runs = runs;
      TakeSteps(strided, settings, 1);
      apart.DrawGradients(1);
      int64_t at = 0;
      for (const PlaceRun& run : runs) {
        const int64_t end = std::clamp(run.end - TestState::kFirstPlace, at, kCount);
        UpdateArrays part = apart.arrays.Part(variant.schema, at, end - at);
        part.place += run.shift;
        UndoRecord undo = {};
        ApplyUpdate(settings, part, undo);
        at = end;
      }
      EXPECT_EQ(strided.state_bytes(), apart.state_bytes()) << variant.name;
    }
  });
}

// A slot on a cache line is written past the caches, if it does not hold the gradient.
TEST(Formats, GiveTheSameWeightsFromASumWhereverTheSlotLies) {
  constexpr int64_t kCount = 1001;
  TestArray sum(DType::kFloat32, kCount);
  sum.Randomize(1);
  ForEachTarget([&](int64_t) {
    for (const UpdateRule& variant : kRuleVariants) {
      for (const DType dtype : kAllDTypes) {
        const UpdateSettings settings = SettingsOf(variant);
        TestState aligned(settings, dtype, kCount, 0), shifted(settings, dtype, kCount, 3);
        for (TestState* state : {&aligned, &shifted}) {
          state->arrays.accumulator = sum.floats();
          state->Update(settings);
        }
        EXPECT_EQ(aligned.slot.bytes(), shifted.slot.bytes()) << variant.name;
      }
    }
  });
}

// Rounding to nearest would leave both where they started.
TEST(Formats, KeepChangesThatAreFarBelowTheirPrecision) {
  constexpr int64_t kCount = 4096;
  constexpr int kSteps = 200;
  for (const StateFormat format : {StateFormat::kBFloat16, StateFormat::kCompact}) {
    UpdateSettings settings = {.lr = 1e-6, .weight_decay = 1, .format = format};
    TestState state(settings, DType::kFloat32, kCount);
    const std::vector<float> ones(kCount, 1);
    for (const int which : {0, 2})
      EncodeState(state.rule, which, ones.data(), kCount, state.arrays.planes);
    for (; settings.step <= kSteps; ++settings.step) {
      std::fill_n(state.slot.floats(), kCount, 0);
      state.Update(settings);
    }
    const auto mean = [&](int which) {
      const std::vector<float> values = state.Decoded(which);
      return std::accumulate(values.begin(), values.end(), 0.0) / kCount;
    };
    EXPECT_NEAR(mean(0), 1 - kSteps * 1e-6, kSteps * 5e-8);
    EXPECT_NEAR(mean(2), std::pow(0.999, kSteps), 0.003);
  }
}

TEST(Formats, EncodeWhatTheyDecodeToTheSameBytes) {
  for (const UpdateRule& variant : kRuleVariants) {
    TestState stepped(SettingsOf(variant), DType::kFloat16, 777),
        copy(SettingsOf(variant), DType::kFloat16, 777);
    TakeSteps(stepped, SettingsOf(variant), 5);
    TakeSteps(copy, SettingsOf(variant), 1);
    for (int state = variant.states.size(); state-- > 0;) {
      EXPECT_TRUE(
          EncodeState(variant, state, stepped.Decoded(state).data(), 777, copy.arrays.planes));
    }
    EXPECT_EQ(copy.state_bytes(), stepped.state_bytes()) << variant.name;
  }
}

TEST(Formats, CompactHoldsEveryRatioUpToItsLimitAndReportsALargerOne) {
  TestState state({.format = StateFormat::kCompact}, DType::kBFloat16, 1);
  const auto encode = [&](int which, float value) {
    return EncodeState(state.rule, which, &value, 1, state.arrays.planes);
  };
  for (const float exp_avg_sq : {1e-20F, 0.99F, 1.F, 1.99F, 2.F, 3e20F}) {
    const auto largest = static_cast<float>(packed::kLargestRatio * std::sqrt(exp_avg_sq));
    encode(2, exp_avg_sq);
    EXPECT_TRUE(encode(1, -largest));
    EXPECT_NEAR(state.Decoded(1)[0] / -largest, 1, 0.02);
    EXPECT_FALSE(encode(1, 2.1F * largest));
  }
}

TEST(Average, FollowsFp64AndAdvancesAlikeWithoutAGradient) {
  ForEachTarget([](int64_t) {
    for (const UpdateRule& variant : kRuleVariants) {
      if (!variant.averaged) continue;
      UpdateSettings settings = SettingsOf(variant);
      TestState state(settings, DType::kBFloat16, 333);
      std::vector<double> reference(333);
      for (; settings.step <= 6; ++settings.step) {
        UndoRecord undo = {};
        state.DrawGradients(settings.step);
        if (settings.step % 3 == 0) {
          AdvanceAverage(settings, state.arrays, undo);
        } else {
          state.Update(settings);
        }
        const std::vector<float> master = state.Decoded(0);
        for (int i = 0; i < 333; ++i) reference[i] = 0.9 * reference[i] + 0.1 * master[i];
      }
      const std::vector<float> average = state.Decoded(variant.states.size() - 1);
      for (int i = 0; i < 333; ++i)
        ASSERT_NEAR(average[i], reference[i], 3e-7 * std::abs(reference[i]) + 1e-8);
    }
  });
}

TEST(Formats, FinishWithTheSameBitsAfterBeingKilledInsideATile) {
  for (const UpdateRule& variant : kRuleVariants) {
    const UpdateSettings settings = SettingsOf(variant);
    TestState calm(settings, DType::kBFloat16, 9000), killed(settings, DType::kBFloat16, 9000);
    TestArray memory(DType::kFloat32, sizeof(UndoRecord) / 4);
    auto& undo = *static_cast<UndoRecord*>(memory.data());
    TakeSteps(calm, settings, 1);
    killed.DrawGradients(1);
    killed.slot.DieOnWritingPage(2, [&] { ApplyUpdate(settings, killed.arrays, undo); });
    ApplyUpdate(settings, killed.arrays, undo);
    EXPECT_EQ(killed.state_bytes(), calm.state_bytes());
    EXPECT_EQ(killed.slot.bytes(), calm.slot.bytes());
  }
}

}  // namespace
}  // namespace offloadd
