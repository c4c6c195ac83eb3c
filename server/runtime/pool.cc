#include "server/runtime/pool.h"

#include <sched.h>
#include <tbb/global_control.h>
#include <tbb/task_arena.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/fixed_threads.h"
#include "base/host.h"

namespace offloadd {
namespace {

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer cannot see how TBB hands a function to a thread, and would report every task.
struct TaskArena {
  TaskArena(int count, int /*reserved*/) : threads(count) {}
  void enqueue(std::function<void()> function) { threads.Post(std::move(function)); }
  FixedThreads threads;
};
#else
using TaskArena = tbb::task_arena;
#endif

}  // namespace

StatusOr<int64_t> Work::Await(int64_t end) {
  const absl::MutexLock lock(&mutex_);
  while (leading_ < end) {
    wanted_ = std::min(wanted_, end);
    progress_.Wait(&mutex_);
  }
  RETURN_IF_ERROR(status_);
  return leading_;
}

bool Work::RunOne(const std::shared_ptr<Work>& work) {
  int64_t index = work->next_;
  do {
    if (index >= work->allowed_) return false;
  } while (!work->next_.compare_exchange_weak(index, index + 1));
  try {
    work->task_(index, work);
  } catch (const std::bad_alloc&) {
    work->Finish(index, absl::DataLossError("the daemon ran out of memory"));
  }
  return true;
}

void Work::Finish(int64_t index, const Status& status) {
  const absl::MutexLock lock(&mutex_);
  status_.Update(status);
  finished_[index] = true;
  while (leading_ < count_ && finished_[leading_]) ++leading_;
  if (leading_ == count_) seconds_ = std::max(SecondsSince(start_), 1e-9);
  if (leading_ >= wanted_) {
    wanted_ = INT64_MAX;
    progress_.SignalAll();
  }
}

struct Pool::Arena {
  Arena(int threads, const std::vector<int>& allowed) : arena(threads, 0) {
    for (const int cpu : allowed) CPU_SET_S(cpu, sizeof cpus, cpus);
  }

  // Workers move between arenas. They are pinned only once some pool has CPUs of its own.
  void Enter() {
    thread_local int64_t entered = 0;
    if (pins && std::exchange(entered, id) != id) sched_setaffinity(0, sizeof cpus, cpus);
  }

  static inline std::atomic<int64_t> made = 0;
  const int64_t id = ++made;
  std::optional<tbb::global_control> control;
  TaskArena arena;
  cpu_set_t cpus[8] = {};
  bool pins = false;
  std::atomic<int> posted = 0;         // Functions that are queued or running.
  std::atomic<int> posted_to_all = 0;  // Of the whole pool: its parts' too.

  absl::Mutex mutex;
  int busy ABSL_GUARDED_BY(mutex) =
      0;  // As `posted`, but it falls before a function is quite over.
  std::deque<std::function<void()>> idle ABSL_GUARDED_BY(mutex);
};

Pool::Pool(int threads)
    : threads_(threads), arena_(std::make_unique<Arena>(threads, AllowedCpus())), whole_(*this) {
  // TBB counts the calling thread, which never joins in here.
  arena_->control.emplace(tbb::global_control::max_allowed_parallelism, threads + 1);
}

Pool::Pool(Pool& whole, int threads, const std::vector<int>& cpus)
    : threads_(threads), arena_(std::make_unique<Arena>(threads, cpus)), whole_(whole) {
  arena_->pins = whole.arena_->pins = true;
}

Pool::~Pool() {
  // Every Work is over by now, but the last functions that ran its tasks may still be finding that
  // out.
  while (arena_->posted > 0) std::this_thread::yield();
}

void Pool::StartThreads() {
  // Each keeps its thread until all have one. Another Pool in the process may allow fewer.
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  std::atomic<int> started = 0;
  absl::Notification all_started;
  const auto wait = [&](int64_t index, const std::shared_ptr<Work>& work) {
    if (++started == threads_) all_started.Notify();
    all_started.WaitForNotificationWithDeadline(deadline);
    work->Finish(index, {});
  };
  const auto work = std::make_shared<Work>(threads_, wait);
  Allow(work, threads_);
  work->AwaitAll().IgnoreError();
}

void Pool::Allow(const std::shared_ptr<Work>& work, int64_t end) {
  const int64_t more = end - work->allowed_.exchange(end);
  for (int64_t i = 0; i < std::min<int64_t>(threads_, more); ++i) Enqueue(work);
}

std::shared_ptr<Work> Pool::Start(std::shared_ptr<Work> work) {
  if (work->count() == 1) {
    work->allowed_ = 1;
    Work::RunOne(work);
  } else {
    Allow(work, work->count());
  }
  return work;
}

std::shared_ptr<Work> Pool::Start(int64_t count, std::function<Status(int64_t)> task) {
  return Start(std::make_shared<Work>(
      count, [task = std::move(task)](int64_t index, const std::shared_ptr<Work>& work) {
        work->Finish(index, task(index));
      }));
}

void Pool::Post(std::function<void()> function) {
  {
    const absl::MutexLock lock(&arena_->mutex);
    ++arena_->busy;
  }
  Launch(std::move(function));
}

void Pool::PostWhenIdle(std::function<void()> function) {
  {
    const absl::MutexLock lock(&arena_->mutex);
    arena_->idle.push_back(std::move(function));
  }
  LaunchIdleFunction(0);
}

// `ended` functions have just stopped being busy.
void Pool::LaunchIdleFunction(int ended) {
  absl::ReleasableMutexLock lock(&arena_->mutex);
  arena_->busy -= ended;
  if (arena_->idle.empty() || arena_->busy >= threads_) return;
  ++arena_->busy;
  std::function<void()> function = std::move(arena_->idle.front());
  arena_->idle.pop_front();
  lock.Release();
  Launch(std::move(function));
}

void Pool::Launch(std::function<void()> function) {
  ++arena_->posted;
  ++whole_.arena_->posted_to_all;
  arena_->arena.enqueue([this, function = std::move(function)] {
    arena_->Enter();
    function();
    LaunchIdleFunction(1);
    --whole_.arena_->posted_to_all;
    --arena_->posted;
  });
}

void Pool::Enqueue(std::shared_ptr<Work> work) {
  Post([this, work = std::move(work)] {
    while (Work::RunOne(work)) {
      // Another is waiting for a thread.
      if (arena_->posted > threads_ || whole_.arena_->posted_to_all > whole_.threads_)
        return Enqueue(work);
    }
  });
}

}  // namespace offloadd
