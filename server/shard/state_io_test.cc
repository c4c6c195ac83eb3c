#include "server/shard/state_io.h"

#include <array>

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class StateIoTest : public PartsTestWithStorage {
 protected:
  // Writes 2 and 4 as fp32.
  Status Write(const std::string& fields) {
    const wire::Write write = Text{fields + R"( dtype: 1 data: "\0\0\0\100\0\0\200\100")"};
    return state_.Write(std::array{&write}, reply_);
  }

  StateIo& state_ = parts_.state;
};
INSTANTIATE_TEST_SUITE_P(, StateIoTest, testing::Values(wire::STORAGE_RAM, wire::STORAGE_NVME));

TEST_P(StateIoTest, AWriteAcrossTwoBlocksIsReadBackAndReachesTheSlots) {
  const int64_t last = StoreShape::kBlockElements - layout().segments[1].store_offset - 1;
  EXPECT_OK(Write(absl::StrCat("segment: 1 state: STATE_MASTER offset: ", last)));
  EXPECT_EQ(Read(wire::STATE_MASTER, 1, last), 2);
  EXPECT_EQ(Read(wire::STATE_MASTER, 1, last + 1), 4);
  EXPECT_EQ(Read(wire::STATE_EXP_AVG, 1, last), 0);
  EXPECT_OK(state_.CopyWeightsToSlots());
  EXPECT_EQ(Slot(1)[last + 1], 4);
}

TEST_P(StateIoTest, ARangeOutsideThePlanesOrTheSegmentIsRefused) {
  for (const char* range : {"segment: 1 state: 0", "segment: 1 state: 4", "segment: 0 state: 1",
                            "segment: 2 state: 1", "segment: 1 state: 1 offset: 139999"}) {
    EXPECT_FAILS(Write(range), "no such state, segment or range") << range;
  }
  EXPECT_EQ(Progress().writes(), 0);
}

TEST_P(StateIoTest, OnlyOverwritingWhatAStepHasUsedIsDamageUntilTheNextStep) {
  EXPECT_OK(Write("segment: 1 state: 1"));
  EXPECT_EQ(Progress().damage(), "");
  Step(2);
  EXPECT_OK(Write("segment: 1 state: 1 merge: true"));
  EXPECT_TRUE(Progress().merged());
  EXPECT_EQ(Progress().damage(), "");
  EXPECT_OK(Write("segment: 1 state: 1"));
  EXPECT_THAT(Progress().damage(), testing::HasSubstr("overwritten"));
  Step(2);
  EXPECT_EQ(Progress().damage(), "");
}

TEST_P(StateIoTest, ALoadThatHasWrittenEndsOnlyWithARestore) {
  Step(2);
  EXPECT_OK(state_.BeginLoad(Text{R"(folder: "first")"}));
  EXPECT_FAILS(Prepare(), "has begun and not ended");
  EXPECT_OK(state_.AbandonLoad());
  EXPECT_FALSE(Progress().has_loading());
  EXPECT_OK(state_.BeginLoad(Text{R"(folder: "first")"}));
  EXPECT_OK(state_.Count(Text{"tensor: -1 set: true steps: 5"}, reply_));
  EXPECT_OK(state_.BeginLoad(Text{R"(folder: "second")"}));
  EXPECT_EQ(Progress().loading(), "second");
  EXPECT_FAILS(state_.AbandonLoad(), "cannot be abandoned");
  EXPECT_FAILS(state_.Restore(Text{"tensor_steps: 1"}), "for each tensor");
  EXPECT_OK(
      state_.Restore(Text{"steps: 9 tensor_steps: [7, 8] load_id: 3 settings { loss_scale: 1 }"}));
  EXPECT_EQ(Progress().damage(), "");
  EXPECT_EQ(Progress().steps(), 9);
  EXPECT_EQ(Progress().load_id(), 3);
  EXPECT_OK(state_.Describe(Text{}, reply_));
  EXPECT_THAT(reply_.tensor_steps(), testing::ElementsAre(7, 8));
}

}  // namespace
}  // namespace offloadd
