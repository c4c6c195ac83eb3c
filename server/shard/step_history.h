#ifndef SERVER_SHARD_STEP_HISTORY_H_
#define SERVER_SHARD_STEP_HISTORY_H_

#include <deque>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/offloadd.pb.h"
#include "server/runtime/pool.h"

namespace offloadd {

// A shard's last steps. Watchers poll it, so they cost a step nothing, and they share it with the
// shard, so they can still read the last steps of one that was freed. Thread-safe.
class StepHistory {
 public:
  static constexpr int kMostSteps = 256;

  struct Totals {
    int64_t updates = 0, update_bytes = 0;
    double update_seconds = 0, waited_seconds = 0;
  };

  // The event shows once `update` is over. The one before must be.
  void Begin(v1::StepEvent event, std::shared_ptr<Work> update);

  // The last `most` of those after `sequence`, oldest first.
  std::vector<v1::StepEvent> After(int64_t sequence, int most = kMostSteps);

  v1::StepEvent last_skipped();  // Its sequence is zero if there was none.
  void ForgetLastSkipped();
  Totals totals();

 private:
  void RecordIfOver() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<v1::StepEvent> events_ ABSL_GUARDED_BY(mutex_);
  v1::StepEvent running_ ABSL_GUARDED_BY(mutex_);
  v1::StepEvent last_skipped_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Work> update_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // SERVER_SHARD_STEP_HISTORY_H_
