#include "server/shard/inspection_lock.h"

#include <gtest/gtest.h>

namespace offloadd {
namespace {

TEST(InspectionLockTest, HasOneHolderAtATime) {
  InspectionLock lock;
  InspectionLock::Hold hold = lock.Take(Seconds(0));
  EXPECT_NE(hold, nullptr);
  EXPECT_EQ(lock.Take(Seconds(0)), nullptr);
  hold.reset();
  EXPECT_NE(lock.Take(Seconds(0)), nullptr);
}

}  // namespace
}  // namespace offloadd
