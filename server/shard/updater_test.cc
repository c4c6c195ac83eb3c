#include "server/shard/updater.h"

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class UpdaterTest : public PartsTestWithStorage {
 protected:
  Updater& updater_ = parts_.updater;
};
INSTANTIATE_TEST_SUITE_P(, UpdaterTest, testing::Values(wire::STORAGE_RAM, wire::STORAGE_NVME));

TEST_P(UpdaterTest, ChangesOnlyTheCommittedTensorsAndThenFreesTheSlots) {
  EXPECT_FAILS(updater_.Await(Text{}, reply_).status(), "no step");
  EXPECT_OK(Deliver(2, 1));
  EXPECT_OK(Commit(R"(scale: 3 updated: "\0\1")"));
  EXPECT_TRUE(updater_.Await(Text{"end: 2"}, reply_).value_or(false));
  EXPECT_EQ(Slot(0)[0], 2);
  EXPECT_FLOAT_EQ(Slot(1)[kLongTensor - 1], -0.25);
  EXPECT_FALSE(updater_.finished());
  EXPECT_OK(updater_.Finish());
  EXPECT_TRUE(updater_.finished());
  EXPECT_EQ(layout().segments[1].record->state(), SlotState::kFree);
  EXPECT_EQ(Read(wire::STATE_EXP_AVG, 0), 0);
  EXPECT_EQ(Read(wire::STATE_EXP_AVG, 1, kLongTensor - 1), 3);
}

TEST_P(UpdaterTest, ReturnsTheFirstWeightsWhileAReaderHoldsBackTheLast) {
  EXPECT_OK(Deliver(2, 1));
  const auto lease = leases_.Take(parts_.extents.ShareLayout(), Leases::Holder::kExport).value();
  EXPECT_OK(Commit());
  EXPECT_OK(leases_.Advance(*lease, 1).status());
  EXPECT_FALSE(updater_.Await(Text{"end: 1"}, reply_).value_or(true));
  EXPECT_EQ(reply_.segments_ready(), 1);
  EXPECT_FLOAT_EQ(Slot(0)[0], -0.25);
  EXPECT_EQ(Slot(1)[kLongTensor - 1], 2);
  leases_.End(*lease, "it is done");
  EXPECT_OK(updater_.Finish());
  EXPECT_FLOAT_EQ(Slot(1)[kLongTensor - 1], -0.25);
}

TEST_P(UpdaterTest, AnUpdateThatAKillCutShortIsAppliedOnce) {
  EXPECT_OK(Deliver(2, 1));
  EXPECT_OK(Commit());
  EXPECT_OK(updater_.work()->AwaitAll());
  // As a kill leaves it just before the last chunk is marked. On NVMe its block is already kept.
  layout().chunks.back().record->updated = 0;
  if (GetParam() == wire::STORAGE_NVME) Slot(1)[kLongTensor - 1] = 2;
  Updater next(root_, parts_.log, parts_.extents, parts_.gradients, parts_.lagging,
               parts_.forecaster, leases_);
  next.Start();
  EXPECT_EQ(next.work()->count(), 1);
  EXPECT_OK(next.Finish());
  EXPECT_FLOAT_EQ(Slot(1)[kLongTensor - 1], -0.25);
  for (const int64_t at : {int64_t{0}, kLongTensor - 100, kLongTensor - 1}) {
    EXPECT_EQ(Read(wire::STATE_EXP_AVG, 1, at), 1) << at;
  }
}

}  // namespace
}  // namespace offloadd
