#include "client/job/shard_connector.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(ShardConnector, RefusesRanksThatOpenDifferentJobs) {
  TestRank::Run(2, [](TestRank& self) {
    JobOptions options = TestJob::Options();
    if (self.rank == 1) options.algorithm = wire::ALGORITHM_LION;
    EXPECT_THAT(TestJob(self, options).Open(),
                IsRefusalWith("with SGD and another job '' with Lion"));
  });
}

TEST(ShardConnector, LeavesANamedShardWithTheDaemonOnlyIfItIsToBeKept) {
  for (const Job::Ending ending : {Job::Ending::kKeep, Job::Ending::kFree}) {
    TestJob first(TestJob::Named());
    ASSERT_OK(first.Open());
    ASSERT_OK(first.Train());
    first.Close(ending);
    TestJob second(TestJob::Named());
    ASSERT_OK(second.Open());
    EXPECT_EQ(second.steps(), ending == Job::Ending::kKeep ? 1 : 0);
  }
}

}  // namespace
}  // namespace offloadd
