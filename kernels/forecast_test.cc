#include <cstring>
#include <optional>

#include "kernels/test_state.h"

namespace offloadd {
namespace {

constexpr int64_t kCount = 1500 + 13;

// Steps one state by forecasts and another by ApplyUpdate. Returns the share that was listed.
double CompareWithOrdinarySteps(UpdateSettings settings, DType dtype, uint32_t seed,
                                double window = 2.25) {
  std::mt19937 random(seed);
  TestState ordinary(settings, dtype, kCount), early(settings, dtype, kCount);
  early.arrays.spare = early.spare.data();
  const std::vector<PlaceRun> runs = DrawRuns(kCount, seed);
  if (seed % 4 == 0) early.arrays.runs = ordinary.arrays.runs = runs;
  std::vector<uint32_t> list(8 * (kCount + kTileElements));
  std::optional<UpdateSettings> lagging;
  size_t listed = 0;
  constexpr int kSteps = 6;
  for (settings.step = 1; settings.step <= kSteps; ++settings.step) {
    const double near = std::array{0.3, -0.02, 1.0}[random() % 3], far = near * window;
    const double inside = std::uniform_real_distribution<double>(1, window)(random) * near;
    ordinary.DrawGradients(seed + settings.step);
    early.DrawGradients(seed + settings.step);
    settings.gradient_scale = near;
    Forecast forecast = {settings, far, list};
    UndoRecord undo = {};
    ApplyAndForecast(early.rule, lagging ? &*lagging : nullptr, &forecast, early.arrays, undo);
    EXPECT_EQ(early.state_bytes(), ordinary.state_bytes());
    EXPECT_FALSE(forecast.overflowed);

    settings.gradient_scale = std::array{near, far, inside, inside}[random() % 4];
    CompleteForecast(settings, std::span(list).first(forecast.list_words), early.arrays);
    ordinary.Update(settings);
    EXPECT_EQ(early.slot.bytes(), ordinary.slot.bytes()) << "in step " << settings.step;
    lagging = settings;
    listed += forecast.list_words /
              (RuleOf(settings.algorithm, settings.format, false).schema.size() + 2);
  }
  return static_cast<double>(listed) / kSteps / kCount;
}

TEST(Forecast, GivesTheBitsOfAnUpdateForEveryRuleFormatAndTarget) {
  uint32_t seed = 0;
  ForEachTarget([&](int64_t) {
    for (const UpdateRule& variant : kRuleVariants) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        UpdateSettings settings = SettingsOf(variant);
        ++seed;
        settings.lr = std::array{1e-5, 1e-3, 0.1}[seed % 3];
        settings.decoupled = seed % 5 < 3;
        settings.nesterov = seed % 7 < 3;
        settings.eps = seed % 11 == 0 ? 0 : 1e-8;
        SCOPED_TRACE(testing::Message()
                     << variant.name << " " << NameOf(variant.format) << " " << seed);
        CompareWithOrdinarySteps(settings, dtype, seed);
      }
    }
  });
}

// With a large rate, Adam's result turns round inside the window for many elements.
TEST(Forecast, HoldsWhereAdamIsNotMonotoneInTheScale) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    CompareWithOrdinarySteps({.lr = 3e-3, .beta1 = 0.5, .beta2 = 0.5}, DType::kBFloat16, seed);
  }
}

// Here only the margin around the CPU's estimate of a quotient keeps the bounds apart.
TEST(Forecast, HoldsInAWindowWithNoWidth) {
  ForEachTarget([](int64_t) {
    uint32_t seed = 0;
    for (const double eps : {0.0, 1e-42, 1e-30, 1e-8, 1.0, kLargestForecastEps}) {
      const UpdateSettings settings = {.lr = std::max(0.1, eps), .eps = eps};
      EXPECT_LT(CompareWithOrdinarySteps(settings, DType::kBFloat16, ++seed, 1), 0.9) << eps;
    }
  });
}

TEST(Forecast, GivesUpIfEpsIsTooLargeForTheEstimate) {
  TestState state({}, DType::kBFloat16, kCount);
  state.arrays.spare = state.spare.data();
  std::vector<uint32_t> list(8 * (kCount + kTileElements));
  Forecast forecast = {{.eps = 2 * kLargestForecastEps}, 2, list};
  UndoRecord undo = {};
  ApplyAndForecast(state.rule, nullptr, &forecast, state.arrays, undo);
  EXPECT_TRUE(forecast.overflowed);
}

TEST(Forecast, DecidesMostWeightsAtTheRateOfAFineTune) {
  EXPECT_LT(CompareWithOrdinarySteps({.lr = 1e-5}, DType::kBFloat16, 1), 0.1);
}

TEST(Forecast, ThatOverflowsItsListStillMovesTheGradient) {
  TestState state({}, DType::kBFloat16, kCount);
  state.arrays.spare = state.spare.data();
  state.DrawGradients(1);
  const std::vector<char> gradient = state.slot.bytes();
  TestArray list(DType::kFloat32, 12);
  Forecast forecast = {{.lr = 1, .eps = 1}, 2, {static_cast<uint32_t*>(list.data()), 12}};
  UndoRecord undo = {};
  ApplyAndForecast(state.rule, nullptr, &forecast, state.arrays, undo);
  EXPECT_TRUE(forecast.overflowed);
  EXPECT_EQ(state.spare.bytes(), gradient);
}

TEST(Forecast, KilledInsideATileLosesNeitherTheLaggingStepNorTheNewGradient) {
  for (const UpdateRule& variant : std::span(kRuleVariants).first(kVariantsOfARule)) {
    // With 4100 elements the fault lands in the partial tile at the end.
    for (const int64_t count : {9000, 4100}) {
      const UpdateSettings settings = SettingsOf(variant);
      TestState calm(settings, DType::kBFloat16, count), killed(settings, DType::kBFloat16, count);
      calm.DrawGradients(1);
      calm.Update(settings);
      calm.DrawGradients(2);
      killed.DrawGradients(1);
      killed.arrays.spare = memcpy(killed.spare.data(), killed.slot.data(), 2 * count);
      killed.DrawGradients(2);
      TestArray memory(DType::kFloat32, sizeof(UndoRecord) / 4);
      auto& undo = *static_cast<UndoRecord*>(memory.data());
      std::vector<uint32_t> list(8 * count);
      Forecast forecast = {settings, 2, list};
      killed.slot.DieOnWritingPage(
          2, [&] { ApplyAndForecast(variant, &settings, &forecast, killed.arrays, undo); });
      ApplyAndForecast(variant, &settings, nullptr, killed.arrays, undo);
      EXPECT_EQ(killed.state_bytes(), calm.state_bytes());
      EXPECT_EQ(killed.spare.bytes(), calm.slot.bytes());
    }
  }
}

}  // namespace
}  // namespace offloadd
