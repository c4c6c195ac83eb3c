#include "server/shard/step_statistics.h"

#include <cmath>

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

using StepStatisticsTest = PartsTest;

TEST_F(StepStatisticsTest, GivesEachTensorsUnscaledGradientAndUpdate) {
  EXPECT_FALSE(parts_.statistics.known());
  EXPECT_OK(Deliver(8, 1));
  EXPECT_OK(Commit(R"(scale: 1 unscale: 0.5 updated: "\0\1")"));
  EXPECT_OK(parts_.updater.Finish());
  EXPECT_OK(parts_.extents.Add(Text{kThirdTensor}, {}).status());
  const std::vector<TensorStatistics> tensors = parts_.statistics.ByTensor();
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].steps, 0);
  EXPECT_EQ(tensors[0].update_squares, 0);
  EXPECT_EQ(tensors[1].steps, 1);
  EXPECT_EQ(tensors[1].gradient_squares, 16 * kLongTensor);
  EXPECT_NEAR(tensors[1].update_squares, 0.25 * 0.25 * kLongTensor, 1);
  EXPECT_EQ(tensors[2].gradient_squares, 0);
  // Adam's three planes are read and written, and so is the fp32 slot.
  EXPECT_EQ(history_.After(0).at(0).update_bytes(), 32 * kLongTensor);
}

TEST_F(StepStatisticsTest, ASkippedStepNamesWhatOverflowedUntilALoad) {
  Slot(1)[3] = INFINITY;
  Slot(1)[kLongTensor - 1] = NAN;
  EXPECT_OK(parts_.gradients.Deliver(Text{"end: 2 number: 1"}));
  EXPECT_OK(Commit("skip: true"));
  EXPECT_OK(parts_.updater.Finish());
  EXPECT_EQ(parts_.statistics.ByTensor()[1].non_finite_gradients, 2);
  EXPECT_THAT(history_.last_skipped().overflowed(), testing::ElementsAre("long"));
  EXPECT_OK(RestoreStep(parts_, Text{"tensor_steps: [0, 0] settings { loss_scale: 1 }"}));
  EXPECT_FALSE(parts_.statistics.known());
  EXPECT_EQ(history_.last_skipped().sequence(), 0);
}

}  // namespace
}  // namespace offloadd
