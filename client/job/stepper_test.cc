#include "client/job/stepper.h"

#include <algorithm>
#include <cmath>

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(Stepper, AppliesTheMeanOverRanksOfWhatEachHasSummed) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open({"a", "b", "c"}));
    ASSERT_OK(job.Send(self.rank, 2));
    if (self.rank == 0) {
      ASSERT_OK(job.Send(0, 2));  // This one is late.
      ASSERT_OK(job->stepper().EndPass());
      ASSERT_OK(job.Send(0, 2));  // Rank 1 joins this pass from its step.
    }
    ASSERT_OK(job.Step());
    EXPECT_EQ(job.weights["a"], Filled(7));
    EXPECT_EQ(job.weights["b"], Filled(9));
    EXPECT_EQ(job.weights["c"], Filled(10));
    EXPECT_NEAR(job->stepper().last_step().grad_norm, 20, 1e-6);
  });
}

TEST(Stepper, AStepThatOneRankRefusesIsRefusedOnAllAndKeepsTheGradients) {
  for (const auto group : {TestRank::Group::kData, TestRank::Group::kModel}) {
    const auto main = [](TestRank& self) {
      TestJob job(self);
      ASSERT_OK(job.Open());
      ASSERT_OK(job.Send(0, 1));
      EXPECT_THAT(self.rank == 0 ? job.Step() : job->stepper().RefuseStep(Invalid("no"), false),
                  IsRefusalWith("no"));
      ASSERT_OK(job.Step());
      EXPECT_EQ(job.weights["a"], Filled(9));
      EXPECT_EQ(job.steps(), 1);
    };
    TestRank::Run(2, main, group);
  }
}

TEST(Stepper, SkipsAStepWhoseGradientIsNotFinite) {
  TestJob job;
  ASSERT_OK(job.Open());
  ASSERT_OK(job.Train(INFINITY));
  EXPECT_EQ(job->stepper().last_step().skipped, 1);
  ASSERT_OK(job.Train(1));
  EXPECT_EQ(job.weights["a"], Filled(9));
  EXPECT_EQ(job.steps(), 1);
}

TEST(Stepper, AStepHasThreeSmallAllGathersBesideThoseOfTheWeights) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open());
    ASSERT_OK(job.Train());
    self.all_gathers = 0;
    ASSERT_OK(job.Send(0, 1));
    ASSERT_OK(job->stepper().Step(TestJob::Settings()));
    EXPECT_EQ(self.all_gathers, 3) << "two announcements and the vote";
    EXPECT_OK(job->stepper().Synchronize());
  });
}

TEST(Stepper, PreshardedRanksMayHaveDifferentNumbersOfBuckets) {
  TestRank::Run(2, [](TestRank& self) {
    JobOptions options = TestJob::Options();
    options.presharded = true;
    TestJob job(self, options);
    std::vector<TensorSpec> tensors = job.Tensors({"a"});
    const Share part = self.rank == 0 ? Share{0, 36} : Share{36, 4};
    tensors[0].part = part;
    ASSERT_OK(job->Open(tensors));
    EXPECT_EQ(job->tensors().plan().buckets().size(), 2 - self.rank);
    ASSERT_OK(job.Train());
    EXPECT_EQ(std::ranges::count(job.weights["a"], 9), part.count);
  });
}

}  // namespace
}  // namespace offloadd
