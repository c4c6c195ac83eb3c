#include "base/fixed_threads.h"

#include <gtest/gtest.h>

#include <atomic>

#include "absl/synchronization/notification.h"

namespace offloadd {
namespace {

TEST(FixedThreads, RunsEveryFunctionBeforeItEnds) {
  std::atomic<int> ran = 0;
  {
    FixedThreads threads(3);
    for (int i = 0; i < 100; ++i) threads.Post([&] { ++ran; });
  }
  EXPECT_EQ(ran, 100);
}

TEST(FixedThreads, RefusesWhileAllAreBusyAndTakesAgainOnceOneIsFree) {
  absl::Notification release;
  std::atomic<int> refused_ran = 0, later_ran = 0;
  {
    FixedThreads threads(2);
    const auto block = [&] { release.WaitForNotification(); };
    EXPECT_TRUE(threads.PostWhenIdle(block, Seconds(0)));
    EXPECT_TRUE(threads.PostWhenIdle(block, Seconds(0)));
    EXPECT_FALSE(threads.PostWhenIdle([&] { ++refused_ran; }, Seconds(0.001)));
    release.Notify();
    EXPECT_TRUE(threads.PostWhenIdle([&] { ++later_ran; }, Seconds(60)));
  }
  EXPECT_EQ(refused_ran, 0);
  EXPECT_EQ(later_ran, 1);
}

}  // namespace
}  // namespace offloadd
