#include "client/job/edit_tracker.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(EditTracker, FindsAnEditAndMergesItIntoTheMaster) {
  TestJob job;
  ASSERT_OK(job.Open({"a", "b"}));
  EditTracker& edits = job->edits();
  job.weights["b"][39] = 5;
  ASSERT_OK(edits.Scan(nullptr));
  EXPECT_EQ(edits.Unmerged(), Flags({0, 1}));
  ASSERT_OK(edits.Merge(edits.Unmerged()));
  EXPECT_EQ(job.Master(1), job.weights["b"]);
  EXPECT_FALSE(AnySet(edits.Unmerged()));
}

TEST(EditTracker, ASkipLastsForOneScan) {
  TestJob job;
  ASSERT_OK(job.Open());
  job.weights["a"][0] = 5;
  job->edits().SkipNextScan(0);
  ASSERT_OK(job->edits().Scan(nullptr));
  EXPECT_FALSE(AnySet(job->edits().Unmerged()));
  ASSERT_OK(job->edits().Scan(nullptr));
  EXPECT_TRUE(AnySet(job->edits().Unmerged()));
}

TEST(EditTracker, RecordsOnlyEditsThatFollowAStep) {
  TestJob job;
  ASSERT_OK(job.Open({"a", "b"}));
  job.weights["a"][0] = 5;
  ASSERT_OK(job->edits().Refresh(nullptr));
  job->edits().StepCommitted();
  job.weights["b"][0] = 5;
  ASSERT_OK(job->edits().Refresh(nullptr));
  wire::Prepare settings;
  job->edits().RecordIn(settings);
  EXPECT_THAT(settings.edited_tensors(), testing::ElementsAre(1));
}

TEST(EditTracker, AfterResumingRefusesAnEditThatTheScriptNeverMadeBefore) {
  TestJob job;
  ASSERT_OK(job.Open({"a", "b"}));
  wire::Prepare settings;
  settings.add_edited_tensors(0);
  job->edits().Restore(settings);
  job->edits().Resumed(7);
  job.weights["a"][0] = 5;
  EXPECT_OK(job->edits().Refresh(nullptr));
  job.weights["b"][0] = 5;
  EXPECT_THAT(job->edits().Refresh(nullptr),
              IsRefusalWith("'b' were overwritten after the job resumed at step 7"));
  EXPECT_EQ(job.Master(1), Filled(10));
  job->edits().StateWritten(0, wire::STATE_EXP_AVG);
  EXPECT_OK(job->edits().Refresh(nullptr));
}

}  // namespace
}  // namespace offloadd
