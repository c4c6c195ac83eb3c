#ifndef BASE_FIXED_THREADS_H_
#define BASE_FIXED_THREADS_H_

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"

namespace offloadd {

// A fixed number of threads, all started at once, for functions that may block. Thread-safe.
// Destroying it waits for every function that it has taken.
class FixedThreads {
 public:
  // Throws std::system_error if a thread cannot start, after ending those that did.
  explicit FixedThreads(int count);

  // Functions start in the order given. The caller bounds how many are waiting.
  void Post(std::function<void()> function) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns false, and never runs `function`, if all threads stay busy for `timeout`.
  bool PostWhenIdle(std::function<void()> function, Seconds timeout) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Serve(const std::stop_token& stop);
  bool HasIdleThread() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ssize(queue_) + running_ < count_;
  }
  bool HasWorkOrStops() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !queue_.empty() || stopping_;
  }

  const int count_;
  absl::Mutex mutex_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest goes.
};

}  // namespace offloadd

#endif  // BASE_FIXED_THREADS_H_
