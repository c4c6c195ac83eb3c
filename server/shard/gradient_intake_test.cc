#include "server/shard/gradient_intake.h"

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class GradientIntakeTest : public PartsTestWithStorage {
 protected:
  double Squares(int64_t segment) { return gradients_.SumSquaresOf(layout().segments[segment]); }

  GradientIntake& gradients_ = parts_.gradients;
};
INSTANTIATE_TEST_SUITE_P(, GradientIntakeTest,
                         testing::Values(wire::STORAGE_RAM, wire::STORAGE_NVME));

TEST_P(GradientIntakeTest, ASecondGradientNeedsSumsWhichTakeOverTheFirst) {
  EXPECT_OK(Deliver(2, 1));
  EXPECT_EQ(Squares(1), 4 * kLongTensor);
  EXPECT_FAILS(Deliver(2, 2), "before accumulators");
  EXPECT_OK(ReserveSums(parts_, {}));
  EXPECT_OK(Deliver(3, 2));
  EXPECT_OK(Deliver(100, 2));  // A repeat does nothing.
  EXPECT_EQ(Squares(0), 25);
  EXPECT_EQ(Squares(1), 25 * kLongTensor);
}

TEST_P(GradientIntakeTest, ADeliveryThatAKillCutShortIsAddedOnce) {
  EXPECT_OK(ReserveSums(parts_, {}));
  EXPECT_OK(Deliver(2, 1));
  EXPECT_OK(Deliver(3, 2));
  // As a kill leaves them after the chunks are done, and before the segments take the number.
  for (const Segment& segment : layout().segments) segment.record->Set(SlotState::kSummed, 1);
  EXPECT_OK(Deliver(3, 2));
  EXPECT_OK(Deliver(1, 3));
  EXPECT_EQ(Squares(0), 36);
  EXPECT_EQ(Squares(1), 36 * kLongTensor);
}

TEST_P(GradientIntakeTest, AChangeToTheGradientsCancelsThePrepare) {
  EXPECT_OK(Prepare());
  EXPECT_OK(Deliver(2, 1));
  EXPECT_FALSE(parts_.log.prepared());
  EXPECT_OK(Prepare());
  gradients_.Discard(Text{"begin: 1 end: 2"});
  EXPECT_FALSE(parts_.log.prepared());
  EXPECT_EQ(Squares(0), 4);
  EXPECT_EQ(Squares(1), 0);
  EXPECT_OK(gradients_.CheckCommit(Text{R"(updated: "\1\0")"}));
  EXPECT_FAILS(gradients_.CheckCommit(Text{R"(updated: "\1\1")"}), "tensor 1 has no gradient");
  EXPECT_FAILS(gradients_.CheckCommit(Text{R"(updated: "\1")"}), "a flag for each tensor");
}

}  // namespace
}  // namespace offloadd
