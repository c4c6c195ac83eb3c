// A job's one background thread.
#ifndef CLIENT_RUNTIME_BACKGROUND_WORKER_H_
#define CLIENT_RUNTIME_BACKGROUND_WORKER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "base/adaptive_wait.h"
#include "base/clock.h"
#include "base/status.h"

namespace offloadd {

// Waits for copies and for the daemon, so that the trainer need not. Tasks run in order. None runs
// after one has failed, and that failure is never a refusal. The pipeline never queues more than
// three tasks for each bucket.
//
// It owns its thread. Thread-safe, but only one thread at a time may be in IsOver or Stop. A forked
// child has no such thread, and must neither use nor destroy its parent's worker.
class BackgroundWorker {
 public:
  using Task = std::function<Status()>;
  using TaskId = int64_t;  // Zero stands for no task.

  BackgroundWorker() : thread_([this] { RunTasks(); }) {}
  ~BackgroundWorker() { Stop(); }

  TaskId Post(Task task) ABSL_LOCKS_EXCLUDED(mutex_);
  TaskId last_task() const { return last_posted_; }

  // Whether that task is over, after waiting up to `timeout`; or the failure of any task.
  StatusOr<bool> IsOver(TaskId task, Seconds timeout) ABSL_LOCKS_EXCLUDED(mutex_);

  // Drops what is queued, and waits for the running task, which should watch stopping().
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);
  bool stopping() const { return stopping_; }

 private:
  void RunTasks() ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits for the next task. The result is empty once the worker is stopping.
  Task TakeTask() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  Status status_ ABSL_GUARDED_BY(mutex_);

  // These change only under the lock, and are polled without it.
  std::atomic<TaskId> last_posted_ = 0, last_finished_ = 0;
  std::atomic<bool> stopping_ = false;

  AdaptiveWait caller_wait_, own_wait_;
  std::thread thread_;
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_BACKGROUND_WORKER_H_
