#include "base/fixed_threads.h"

#include <utility>

namespace offloadd {

FixedThreads::FixedThreads(int count) : count_(count) {
  for (int i = 0; i < count; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { Serve(stop); });
  }
}

void FixedThreads::Post(std::function<void()> function) {
  const absl::MutexLock lock(&mutex_);
  queue_.push_back(std::move(function));
}

bool FixedThreads::PostWhenIdle(std::function<void()> function, Seconds timeout) {
  const absl::MutexLock lock(&mutex_);
  const absl::Condition idle(this, &FixedThreads::HasIdleThread);
  if (!mutex_.AwaitWithTimeout(idle, absl::Seconds(timeout.count()))) return false;
  queue_.push_back(std::move(function));
  return true;
}

void FixedThreads::Serve(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [this] {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  });
  while (true) {
    std::function<void()> function;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &FixedThreads::HasWorkOrStops));
      if (queue_.empty()) return;
      function = std::move(queue_.front());
      queue_.pop_front();
      ++running_;
    }
    function();
    const absl::MutexLock lock(&mutex_);
    --running_;
  }
}

}  // namespace offloadd
