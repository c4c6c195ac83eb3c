#include "client/runtime/background_worker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stdexcept>
#include <vector>

#include "absl/synchronization/notification.h"

namespace offloadd {
namespace {

constexpr Seconds kLong(60);

TEST(BackgroundWorker, RunsTasksInOrder) {
  BackgroundWorker worker;
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) {
    worker.Post([&order, i] {
      order.push_back(i);
      return Status();
    });
  }
  ASSERT_TRUE(*worker.IsOver(worker.last_task(), kLong));
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2));
}

TEST(BackgroundWorker, AWaitEndsAtItsTimeout) {
  absl::Notification go;
  BackgroundWorker worker;
  const auto task = worker.Post([&] {
    go.WaitForNotification();
    return Status();
  });
  EXPECT_FALSE(*worker.IsOver(task, Seconds(0.001)));
  go.Notify();
  EXPECT_TRUE(*worker.IsOver(task, kLong));
}

TEST(BackgroundWorker, AFailureIsNoRefusalAndNothingRunsAfterIt) {
  BackgroundWorker worker;
  bool ran = false;
  worker.Post([] { return Invalid("half done"); });
  const auto later = worker.Post([&] {
    ran = true;
    return Status();
  });
  EXPECT_EQ(worker.IsOver(later, kLong).status(), absl::InternalError("half done"));
  worker.Stop();
  EXPECT_FALSE(ran);
}

TEST(BackgroundWorker, AnExceptionIsAFailure) {
  BackgroundWorker worker;
  const auto task = worker.Post([]() -> Status { throw std::runtime_error("thrown"); });
  EXPECT_EQ(worker.IsOver(task, kLong).status(), absl::InternalError("thrown"));
}

TEST(BackgroundWorker, StopEndsTheRunningTaskAndDropsTheRest) {
  BackgroundWorker worker;
  bool ran = false;
  worker.Post([&] {
    while (!worker.stopping()) std::this_thread::yield();
    return Status();
  });
  worker.Post([&] {
    ran = true;
    return Status();
  });
  worker.Stop();
  EXPECT_FALSE(ran);
}

TEST(BackgroundWorker, AForkedChildCanHaveOneOfItsOwn) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer does not follow threads that start after a fork";
#endif
  const auto works = [](BackgroundWorker& worker) {
    return worker.IsOver(worker.Post([] { return Status(); }), kLong).value_or(false);
  };
  BackgroundWorker parents;
  ASSERT_TRUE(works(parents));
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    BackgroundWorker own;
    _exit(works(own) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(works(parents));
}

}  // namespace
}  // namespace offloadd
