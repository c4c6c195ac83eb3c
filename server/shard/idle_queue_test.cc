#include "server/shard/idle_queue.h"

#include <atomic>
#include <thread>

#include "base/clock.h"
#include "gmock/gmock.h"

namespace offloadd {
namespace {

std::vector<int64_t> TakeAll(IdleQueue& queue) {
  std::vector<int64_t> blocks;
  while (const auto task = queue.Take()) {
    blocks.push_back(task->block);
    queue.End(task->block);
  }
  return blocks;
}

TEST(IdleQueue, GivesForecastsThatLagThenOtherForecastsThenCatchUps) {
  IdleQueue queue;
  queue.SetCatchUps({1, 2}, /*descends=*/true);
  queue.AddForecast(0, /*lags=*/false);
  queue.AddForecast(3, /*lags=*/true);
  EXPECT_THAT(TakeAll(queue), testing::ElementsAre(3, 0, 2, 1));
  EXPECT_TRUE(queue.empty());
}

TEST(IdleQueue, SpreadsItsFirstForecastsOverTheModel) {
  IdleQueue queue;
  for (int64_t block = 0; block < 1000; ++block) queue.AddForecast(block, false);
  const std::vector<int64_t> order = TakeAll(queue);
  int in_tenth[10] = {};
  for (int i = 0; i < 200; ++i) ++in_tenth[order[i] / 100];
  EXPECT_THAT(in_tenth, testing::Each(testing::AllOf(testing::Ge(18), testing::Le(22))));
}

TEST(IdleQueue, WithdrawsWaitingBlocksAndWaitsOnlyForTasksInTheRange) {
  IdleQueue queue;
  queue.SetCatchUps({0, 1, 2, 5}, /*descends=*/false);
  ASSERT_TRUE(queue.Take() && queue.Take());
  queue.AddForecast(3, true);
  queue.AddForecast(4, false);
  std::atomic<bool> has_ended = false;
  const std::jthread worker([&] {
    std::this_thread::sleep_for(Seconds(0.02));
    has_ended = true;
    queue.End(1);
  });
  queue.Withdraw(1, 5);
  EXPECT_TRUE(has_ended);
  EXPECT_THAT(TakeAll(queue), testing::ElementsAre(5));
}

}  // namespace
}  // namespace offloadd
