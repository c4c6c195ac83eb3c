#include "client/job/live_state.h"

#include <gtest/gtest.h>

namespace offloadd {
namespace {

wire::Reply OneOfTwoShardsAt(int64_t step) {
  wire::Reply reply;
  wire::ShardProgress& progress = *reply.mutable_progress();
  progress.mutable_open()->set_world_size(2);
  progress.mutable_open()->set_model_parallel_size(1);
  progress.set_has_state(true);
  progress.set_sequence(step);
  progress.set_steps(step);
  return reply;
}

TEST(LiveState, NeedsAShardOnEveryRank) {
  EXPECT_FALSE(LiveState::Of({{wire::Reply(), wire::Reply()}}).exists);
  EXPECT_TRUE(LiveState::Of({{OneOfTwoShardsAt(4), OneOfTwoShardsAt(4)}}).usable());
  EXPECT_EQ(LiveState::Of({{OneOfTwoShardsAt(4), wire::Reply()}}).flaw,
            "rank 1 finds no state for it on its node");
}

TEST(LiveState, AShardMayLagOneStepOnlyIfItHadPreparedIt) {
  wire::Reply behind = OneOfTwoShardsAt(3);
  EXPECT_EQ(LiveState::Of({{behind, OneOfTwoShardsAt(4)}}).flaw,
            "rank 0 is at step 3 and another at 4");
  behind.mutable_progress()->mutable_prepared();
  const LiveState live = LiveState::Of({{behind, OneOfTwoShardsAt(4)}});
  EXPECT_TRUE(live.usable());
  EXPECT_TRUE(live.lagging);
  EXPECT_EQ(live.newest.sequence(), 4);
}

TEST(LiveState, ALoadIsAbandonedOnlyIfNoShardHasWritten) {
  wire::Reply loading = OneOfTwoShardsAt(4);
  loading.mutable_progress()->set_loading("/saved");
  EXPECT_TRUE(LiveState::Of({{OneOfTwoShardsAt(4), loading}}).abandons_load);
  loading.mutable_progress()->set_load_has_written(true);
  const LiveState live = LiveState::Of({{OneOfTwoShardsAt(4), loading}});
  EXPECT_FALSE(live.abandons_load);
  EXPECT_EQ(live.unfinished_load, "/saved");
}

}  // namespace
}  // namespace offloadd
