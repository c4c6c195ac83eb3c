#include "server/pool.h"

#include <tbb/global_control.h>
#include <tbb/task_arena.h>

#include <algorithm>
#include <thread>

namespace offloadd {

StatusOr<int64_t> Work::Await(int64_t end) {
  std::unique_lock lock(mutex_);
  while (leading_ < end) {
    wanted_ = std::min(wanted_, end);
    progress_.wait(lock);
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
  const std::lock_guard lock(mutex_);
  status_.Update(status);
  finished_[index] = true;
  while (leading_ < count_ && finished_[leading_]) ++leading_;
  if (leading_ == count_) seconds_ = std::max(SecondsSince(start_), 1e-9);
  if (leading_ >= wanted_) {
    wanted_ = INT64_MAX;
    progress_.notify_all();
  }
}

struct Pool::Arena {
  // TBB counts the calling thread, which never joins in here.
  explicit Arena(int threads)
      : control(tbb::global_control::max_allowed_parallelism, threads + 1), arena(threads, 0) {}
  tbb::global_control control;
  tbb::task_arena arena;
  std::atomic<int> lanes = 0;  // Queued or running.
};

Pool::Pool(int threads) : threads_(threads), arena_(std::make_unique<Arena>(threads)) {}

Pool::~Pool() {
  // Every Work is over by now, but its last lanes may still be finding that out.
  while (arena_->lanes > 0) std::this_thread::yield();
}

void Pool::Allow(const std::shared_ptr<Work>& work, int64_t end) {
  const int64_t more = end - work->allowed_.exchange(end);
  for (int64_t lane = 0; lane < std::min<int64_t>(threads_, more); ++lane) Enqueue(work);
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
  ++arena_->lanes;
  arena_->arena.enqueue([this, function = std::move(function)] {
    function();
    --arena_->lanes;
  });
}

void Pool::Enqueue(std::shared_ptr<Work> work) {
  Post([this, work = std::move(work)] {
    while (Work::RunOne(work)) {
      if (arena_->lanes > threads_) return Enqueue(work);  // Another is waiting for a thread.
    }
  });
}

}  // namespace offloadd
