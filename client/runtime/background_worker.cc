#include "client/runtime/background_worker.h"

#include <exception>
#include <utility>

#include "absl/time/time.h"

namespace offloadd {

BackgroundWorker::TaskId BackgroundWorker::Post(Task task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.push_back(std::move(task));
  return ++last_posted_;
}

StatusOr<bool> BackgroundWorker::IsOver(TaskId task, Seconds timeout) {
  const auto is_over = [&] { return last_finished_ >= task; };
  const auto has_result = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_over() || !status_.ok();
  };
  const auto block = [&]() -> StatusOr<bool> {
    const absl::MutexLock lock(&mutex_);
    const bool over = has_result() || mutex_.AwaitWithTimeout(absl::Condition(&has_result),
                                                              absl::Seconds(timeout.count()));
    RETURN_IF_ERROR(status_);
    return over;
  };
  return is_over() ? block() : caller_wait_.Wait(is_over, block);
}

void BackgroundWorker::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

BackgroundWorker::Task BackgroundWorker::TakeTask() {
  const auto is_posted = [&] { return last_posted_ > last_finished_; };
  const auto wakes = [&] { return stopping_ || is_posted(); };
  const auto block = [&]() -> Task {
    const absl::MutexLock lock(&mutex_, absl::Condition(&wakes));
    if (stopping_) return {};
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  };
  return is_posted() ? block() : own_wait_.Wait(is_posted, block);
}

void BackgroundWorker::RunTasks() {
  while (const Task task = TakeTask()) {
    Status status;
    try {
      status = task();
    } catch (const std::exception& error) {
      status = absl::InternalError(error.what());
    }
    const absl::MutexLock lock(&mutex_);
    // Half a delivery cannot be retried, so no failure here is one that the job survives.
    status_ = Fatal(status);
    ++last_finished_;
    if (!status_.ok()) return;
  }
}

}  // namespace offloadd
