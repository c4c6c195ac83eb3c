#ifndef SERVER_SHARD_STEP_HISTORY_H_
#define SERVER_SHARD_STEP_HISTORY_H_

#include <deque>

#include "proto/offloadd.pb.h"
#include "server/runtime/pool.h"

namespace offloadd {

// A shard's last steps. Watchers poll it, so they cost a step nothing. Thread-safe.
class History {
 public:
  static constexpr int kMostSteps = 256;

  struct Totals {
    int64_t updates = 0, update_bytes = 0;
    double update_seconds = 0;
  };

  // The event shows once `update` is over. The one before must be.
  void Begin(v1::StepEvent event, std::shared_ptr<Work> update);

  // The last `most` of those after `sequence`, oldest first.
  std::vector<v1::StepEvent> After(int64_t sequence, int most = kMostSteps);

  v1::StepEvent last_skipped();  // Its sequence is zero if there was none.
  void ForgetLastSkipped();
  Totals totals();

 private:
  void CatchUp();

  std::mutex mutex_;
  std::deque<v1::StepEvent> events_;
  v1::StepEvent running_, last_skipped_;
  std::shared_ptr<Work> update_;
  Totals totals_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_STEP_HISTORY_H_
