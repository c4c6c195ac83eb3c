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

bool Work::RunOne(int lane) {
  const int64_t index = next_++;
  if (index >= count_) return false;
  Status status;
  try {
    status = task_(index, lane);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the daemon is out of memory");
  }
  const std::lock_guard lock(mutex_);
  status_.Update(status);
  finished_[index] = true;
  while (leading_ < count_ && finished_[leading_]) ++leading_;
  if (leading_ == count_) seconds_ = SecondsSince(start_);
  if (leading_ >= wanted_) {
    wanted_ = INT64_MAX;
    progress_.notify_all();
  }
  return true;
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

std::shared_ptr<Work> Pool::Start(int64_t count, Work::Task task) {
  auto work = std::make_shared<Work>(count, std::move(task));
  if (count == 1) {
    work->RunOne(0);
  } else {
    for (int lane = 0; lane < std::min<int64_t>(threads_, count); ++lane) Enqueue(work, lane);
  }
  return work;
}

void Pool::Enqueue(std::shared_ptr<Work> work, int lane) {
  ++arena_->lanes;
  arena_->arena.enqueue([this, work = std::move(work), lane] {
    while (work->RunOne(lane)) {
      if (arena_->lanes > threads_) {  // Another Work's lane is waiting for a thread.
        Enqueue(work, lane);
        break;
      }
    }
    --arena_->lanes;
  });
}

}  // namespace offloadd
