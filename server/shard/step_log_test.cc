#include "server/shard/step_log.h"

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class StepLogTest : public PartsTest {
 protected:
  StepLog& log_ = parts_.log;
};

TEST_F(StepLogTest, CountsSkippedStepsAndEachTensorsOwn) {
  for (const char* commit : {R"(sequence: 1 updated: "\1\0")", "sequence: 2 skip: true",
                             R"(sequence: 3 updated: "\1\1")"}) {
    EXPECT_OK(Prepare());
    EXPECT_OK(log_.CheckPrepared(Text{commit}));
    EXPECT_OK(log_.Commit(Text{commit}, layout()));
    EXPECT_TRUE(log_.IsRepeat(Text{commit}));
    EXPECT_FALSE(log_.prepared());
  }
  EXPECT_EQ(log_.sequence(), 3);
  EXPECT_EQ(log_.steps(), 2);
  EXPECT_EQ(log_.skipped_steps(), 1);
  EXPECT_EQ(log_.StepsOf(layout().tensors[0]), 2);
  EXPECT_EQ(log_.StepsOf(layout().tensors[1]), 1);
}

TEST_F(StepLogTest, OnlyTheNextStepCanBePreparedAndOnlyAPreparedOneCommitted) {
  EXPECT_FAILS(log_.CheckIsNext(Text{"sequence: 2"}), "cannot follow step 0");
  EXPECT_FALSE(log_.IsRepeat(Text{"sequence: 0"}));
  EXPECT_FAILS(log_.CheckPrepared(Text{"sequence: 1"}), "not prepared");
  EXPECT_OK(Prepare());
  EXPECT_FAILS(log_.CheckPrepared(Text{"sequence: 2"}), "not prepared");
  log_.CancelPrepare();
  EXPECT_FAILS(log_.CheckPrepared(Text{"sequence: 1"}), "not prepared");
}

TEST_F(StepLogTest, PreparingTheNextStepLeavesTheCommittedOneAlone) {
  Step(2);
  EXPECT_OK(log_.Prepare(Text{"sequence: 2 loss_scale: 1 groups { lr: 7 }"}, layout()));
  EXPECT_EQ(log_.committed().settings->groups(0).lr(), 0.25);
  wire::Prepare kept;
  log_.LoadLastPrepare(kept);
  EXPECT_EQ(kept.groups(0).lr(), 0.25);
  log_.LoadNextPrepare(kept);
  EXPECT_EQ(kept.groups(0).lr(), 7);
}

TEST_F(StepLogTest, ACommitWithoutItsLastStoreHasNotHappenedAndCanBeRepeated) {
  Step(2);
  const wire::Commit commit = Text{R"(sequence: 2 updated: "\1\1")"};
  EXPECT_OK(Prepare());
  EXPECT_OK(log_.Commit(commit, layout()));
  root_.record().sequence = 1;  // As a kill just before that store leaves it.
  EXPECT_EQ(log_.steps(), 1);
  EXPECT_EQ(log_.StepsOf(layout().tensors[1]), 1);
  EXPECT_OK(log_.CheckPrepared(commit));
  EXPECT_OK(log_.Commit(commit, layout()));
  EXPECT_EQ(log_.steps(), 2);
  EXPECT_EQ(log_.StepsOf(layout().tensors[1]), 2);
}

TEST_F(StepLogTest, APrepareThatDoesNotFitLeavesTheOneBefore) {
  EXPECT_OK(Prepare());
  wire::Prepare large = Text{"sequence: 1 loss_scale: 1 groups {}"};
  large.mutable_extra()->resize(kMaxExtraBytes);
  EXPECT_TRUE(absl::IsResourceExhausted(log_.Prepare(large, layout())));
  EXPECT_TRUE(log_.prepared());
}

}  // namespace
}  // namespace offloadd
