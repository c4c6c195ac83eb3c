#include "server/shard/idle_queue.h"

#include <algorithm>
#include <utility>

namespace offloadd {

void IdleQueue::AddForecast(int64_t block, bool lags) {
  const absl::MutexLock lock(&mutex_);
  forecasts_.insert(WaitingOf(block, lags));
}

void IdleQueue::SetCatchUps(std::set<int64_t> blocks, bool descends) {
  const absl::MutexLock lock(&mutex_);
  catch_ups_ = std::move(blocks);
  descends_ = descends;
}

std::optional<IdleQueue::Task> IdleQueue::Take() {
  const absl::MutexLock lock(&mutex_);
  if (!forecasts_.empty()) {
    return Task{taken_.emplace_back(forecasts_.extract(forecasts_.begin()).value().block), true};
  }
  if (catch_ups_.empty()) return std::nullopt;
  const auto next = descends_ ? std::prev(catch_ups_.end()) : catch_ups_.begin();
  return Task{taken_.emplace_back(catch_ups_.extract(next).value()), false};
}

void IdleQueue::End(int64_t block) {
  const absl::MutexLock lock(&mutex_);
  std::erase(taken_, block);
}

void IdleQueue::Withdraw(int64_t first_block, int64_t end_block) {
  const absl::MutexLock lock(&mutex_);
  for (int64_t block = first_block; block < end_block; ++block) {
    for (const bool lags : {false, true}) forecasts_.erase(WaitingOf(block, lags));
    catch_ups_.erase(block);
  }
  const auto are_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(
        taken_, [&](int64_t block) { return block >= first_block && block < end_block; });
  };
  mutex_.Await(absl::Condition(&are_free));  // A task takes one block's time.
}

void IdleQueue::DropForecasts() {
  const absl::MutexLock lock(&mutex_);
  forecasts_.clear();
}

bool IdleQueue::empty() const {
  const absl::MutexLock lock(&mutex_);
  return forecasts_.empty() && catch_ups_.empty();
}

}  // namespace offloadd
