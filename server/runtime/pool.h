// The threads that run kernels, shared by all jobs.
#ifndef SERVER_RUNTIME_POOL_H_
#define SERVER_RUNTIME_POOL_H_

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/status.h"

namespace offloadd {

// Tasks 0 to count - 1, started in that order. Thread-safe. A task that fails does not stop the
// others. The pool shares its ownership for as long as tasks can start.
class Work {
 public:
  // Must lead to one call of Finish for `index`, now or later and from any thread.
  using Task = std::function<void(int64_t index, const std::shared_ptr<Work>& work)>;

  Work(int64_t count, Task task) : count_(count), task_(std::move(task)), finished_(count) {}

  void Finish(int64_t index, const Status& status);

  // Waits until the tasks before `end` are over. Returns how many leading tasks are, or the first
  // failure. Tasks do not wait for clients, so this wait is bounded by the work itself and by
  // whoever holds it back.
  StatusOr<int64_t> Await(int64_t end);
  Status AwaitAll() { return Await(count_).status(); }

  int64_t count() const { return count_; }
  bool over() const { return count_ == 0 || seconds_ > 0; }

  // From the start until the last task ended; zero before that.
  double seconds() const { return seconds_; }

 private:
  friend class Pool;

  // Returns false if no task may start.
  static bool RunOne(const std::shared_ptr<Work>& work);

  const int64_t count_;
  const Task task_;
  const Clock::time_point start_ = Clock::now();
  std::atomic<int64_t> next_ = 0, allowed_ = 0;
  std::atomic<double> seconds_ = 0;

  absl::Mutex mutex_;
  absl::CondVar progress_;
  std::vector<bool> finished_ ABSL_GUARDED_BY(mutex_);
  int64_t leading_ ABSL_GUARDED_BY(mutex_) = 0;
  // Waking a waiter sooner than this would only take a core away.
  int64_t wanted_ ABSL_GUARDED_BY(mutex_) = INT64_MAX;
  Status status_ ABSL_GUARDED_BY(mutex_);
};

// Thread-safe. Works take turns task by task, so a large one does not starve a small one. Every
// Work must be over before the pool is destroyed.
class Pool {
 public:
  static constexpr int kMaxThreads = 1024;

  // Its threads run on any of the process's CPUs.
  explicit Pool(int threads);

  // Borrows up to `threads` of `whole`'s, which outlives it, and runs them on `cpus`.
  Pool(Pool& whole, int threads, const std::vector<int>& cpus);
  ~Pool();

  int threads() const { return threads_; }

  // Starts all threads now. TBB would start them as work comes, and end the process if it could
  // not.
  void StartThreads();

  // Lets the tasks before `end` start. One thread at a time for each Work, with a growing `end`.
  void Allow(const std::shared_ptr<Work>& work, int64_t end);

  // Allows all. A single task runs on the caller's thread, which is quicker than waking another.
  std::shared_ptr<Work> Start(std::shared_ptr<Work> work);
  std::shared_ptr<Work> Start(int64_t count, std::function<Status(int64_t index)> task);
  Status Run(int64_t count, std::function<Status(int64_t index)> task) {
    return Start(count, std::move(task))->AwaitAll();
  }

  // Runs one function on a worker.
  void Post(std::function<void()> function);

  // The same, once a worker has nothing else to do. The function should be short.
  void PostWhenIdle(std::function<void()> function);

 private:
  void Enqueue(std::shared_ptr<Work> work);
  void Launch(std::function<void()> function);
  void LaunchIdleFunction(int ended);

  struct Arena;
  const int threads_;
  const std::unique_ptr<Arena> arena_;
  Pool& whole_;
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_POOL_H_
