#include "server/shard/step_history.h"

#include <algorithm>

namespace offloadd {

void StepHistory::RecordIfOver() {
  if (!update_ || !update_->over()) return;
  running_.set_update_seconds(update_->seconds());
  update_.reset();
  if (running_.skipped()) last_skipped_ = running_;
  totals_.updates += running_.skipped() ? 0 : 1;
  totals_.update_bytes += running_.update_bytes();
  totals_.update_seconds += running_.update_seconds();
  totals_.waited_seconds += running_.waited_seconds();
  events_.push_back(std::move(running_));
  if (events_.size() > kMostSteps) events_.pop_front();
}

void StepHistory::Begin(v1::StepEvent event, std::shared_ptr<Work> update) {
  const absl::MutexLock lock(&mutex_);
  RecordIfOver();
  running_ = std::move(event);
  update_ = std::move(update);
}

std::vector<v1::StepEvent> StepHistory::After(int64_t sequence, int most) {
  const absl::MutexLock lock(&mutex_);
  RecordIfOver();
  const auto first = std::ranges::upper_bound(events_, sequence, {}, &v1::StepEvent::sequence);
  return {events_.end() - std::clamp<int64_t>(most, 0, events_.end() - first), events_.end()};
}

v1::StepEvent StepHistory::last_skipped() {
  const absl::MutexLock lock(&mutex_);
  RecordIfOver();
  return last_skipped_;
}

void StepHistory::ForgetLastSkipped() {
  const absl::MutexLock lock(&mutex_);
  RecordIfOver();
  last_skipped_.Clear();
}

StepHistory::Totals StepHistory::totals() {
  const absl::MutexLock lock(&mutex_);
  RecordIfOver();
  return totals_;
}

}  // namespace offloadd
