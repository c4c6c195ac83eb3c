#ifndef SERVER_SHARD_STEP_STATISTICS_H_
#define SERVER_SHARD_STEP_STATISTICS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "server/shard/extent_list.h"
#include "server/shard/gradient_intake.h"
#include "server/shard/reader.h"
#include "server/shard/shard_root.h"
#include "server/shard/step_history.h"
#include "server/shard/step_log.h"
#include "server/shard/updater.h"

namespace offloadd {

// What a shard notes about its last step, for inspection and for the daemon's log. Training never
// reads it, and none of it is in the records, so a restart forgets it.
//
// One thread at a time. Nothing here fails.
class StepStatistics {
 public:
  // All of these outlive it.
  StepStatistics(const ShardRoot& root, const StepLog& log, const ExtentList& extents,
                 const Updater& updater, StepHistory& history)
      : root_(root), log_(log), extents_(extents), updater_(updater), history_(history) {}

  // Call it when a step's update has started, before its gradients are released.
  void NoteStep(const GradientIntake& gradients);

  // Call it when a load has replaced the step.
  void Forget();

  // If not, ByTensor has only the step counts.
  bool known() const { return !gradient_squares_.empty() || extents_.layout().segments.empty(); }

  // The update must be finished.
  std::vector<TensorStatistics> ByTensor() const;

 private:
  void CountNonFiniteGradients();
  v1::StepEvent EventOfStep() const;
  int64_t BytesMovedByUpdate() const;
  void LogSkip(const v1::StepEvent& event) const;

  const ShardRoot& root_;
  const StepLog& log_;
  const ExtentList& extents_;
  const Updater& updater_;
  StepHistory& history_;
  std::vector<double> gradient_squares_;          // By segment.
  std::vector<std::atomic<int64_t>> non_finite_;  // By segment, in a skipped step.
  int64_t skips_in_a_row_ = 0;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_STEP_STATISTICS_H_
