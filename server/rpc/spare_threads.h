#ifndef SERVER_RPC_SPARE_THREADS_H_
#define SERVER_RPC_SPARE_THREADS_H_

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"

namespace offloadd {

// Threads that are started early, for when no more can be. Thread-safe. When destroyed, it waits
// for what they are running.
class SpareThreads {
 public:
  explicit SpareThreads(int count) : idle_(count) {
    for (int i = 0; i < count; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { Serve(stop); });
    }
  }

  // Returns false, without running `function`, if all stay busy for `patience`.
  bool Start(std::function<void()> function, Seconds patience) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [&] { return idle_ > 0; })) return false;
    waiting_.push_back(std::move(function));
    --idle_;
    changed_.notify_all();
    return true;
  }

 private:
  void Serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !waiting_.empty(); })) {
      const std::function<void()> function = std::move(waiting_.back());
      waiting_.pop_back();
      lock.unlock();
      function();
      lock.lock();
      ++idle_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  int idle_;
  std::vector<std::function<void()>> waiting_;  // At most one for each thread.
  std::vector<std::jthread> threads_;
};

}  // namespace offloadd

#endif  // SERVER_RPC_SPARE_THREADS_H_
