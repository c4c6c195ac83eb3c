#include "server/runtime/idle_work.h"

#include <thread>
#include <utility>

namespace offloadd {

struct IdleWork::Shared {
  Pool& pool;
  const std::function<std::optional<int64_t>()> next;
  const std::function<void(int64_t)> run;

  absl::Mutex mutex;
  bool paused ABSL_GUARDED_BY(mutex) = true;
  int runners ABSL_GUARDED_BY(mutex) = 0;  // Queued in the pool, or running.
  int running ABSL_GUARDED_BY(mutex) = 0;
};

IdleWork::IdleWork(Pool& pool, std::function<std::optional<int64_t>()> next,
                   std::function<void(int64_t)> run)
    : shared_(new Shared{pool, std::move(next), std::move(run)}) {}

void IdleWork::Resume() {
  absl::ReleasableMutexLock lock(&shared_->mutex);
  shared_->paused = false;
  const int missing =
      shared_->pool.threads() - std::exchange(shared_->runners, shared_->pool.threads());
  lock.Release();
  for (int i = 0; i < missing; ++i)
    shared_->pool.PostWhenIdle([shared = shared_] { RunOne(shared); });
}

void IdleWork::Pause() {
  Shared& shared = *shared_;
  const absl::MutexLock lock(&shared.mutex);
  shared.paused = true;
  const auto is_quiet = [&]() ABSL_SHARED_LOCKS_REQUIRED(shared.mutex) {
    return shared.running == 0;
  };
  shared.mutex.Await(absl::Condition(&is_quiet));
}

void IdleWork::RunOne(const std::shared_ptr<Shared>& shared) {
  std::optional<int64_t> task;
  {
    const absl::MutexLock lock(&shared->mutex);
    if (!shared->paused) task = shared->next();
    if (!task) {
      --shared->runners;
      return;
    }
    ++shared->running;
  }
  shared->run(*task);
  {
    const absl::MutexLock lock(&shared->mutex);
    --shared->running;
  }
  // Or a thread that has woken on this core, such as the trainer's, might wait for milliseconds.
  std::this_thread::yield();
  shared->pool.PostWhenIdle([shared] { RunOne(shared); });
}

}  // namespace offloadd
