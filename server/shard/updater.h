#ifndef SERVER_SHARD_UPDATER_H_
#define SERVER_SHARD_UPDATER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "server/shard/extent_list.h"
#include "server/shard/forecaster.h"
#include "server/shard/gradient_intake.h"
#include "server/shard/leases.h"
#include "server/shard/shard_root.h"
#include "server/shard/step_log.h"

namespace offloadd {

// Applies the committed step to the state in the background, block by block in the order of the
// tensors, and leaves the new weights in the slots. It decides which chunks are updated and
// when; chunk_update.h has the arithmetic. A chunk whose forecast holds only gets its weights here,
// and then lags.
//
// A chunk's record takes the step's number once its state and its slot are both done, and the
// gradients stay recorded until all chunks are. So after a kill, Start does just what is left.
//
// One thread at a time, except that Await may run beside Finish. From Start until Finish succeeds,
// workers read the log and the extents, and nothing may change them. If an update fails, the state
// is a mixture of two steps, and Finish and Await fail from then on.
class Updater {
 public:
  // All of these outlive it.
  Updater(const ShardRoot& root, const StepLog& log, const ExtentList& extents,
          GradientIntake& gradients, LaggingState& lagging, Forecaster& forecaster, Leases& leases)
      : root_(root),
        log_(log),
        extents_(extents),
        gradients_(gradients),
        lagging_(lagging),
        forecaster_(forecaster),
        leases_(leases) {}

  // Waits for the workers. End the leases first, or a reader can hold them up.
  ~Updater();
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  // Whether Finish has succeeded since the last commit.
  bool finished() const { return root_.record().finished == log_.sequence(); }

  // Call it once after each commit, and after a recovery that finds the step not finished.
  void Start();

  // Waits until the segments before `await.end` hold their new weights. Returns whether all do.
  StatusOr<bool> Await(const wire::Await& await, wire::Reply& reply) const;

  // Waits for the whole update, and frees the slots for the next step's gradients.
  Status Finish();

  // Of the last update that this daemon started. The work is null if there was none.
  const std::shared_ptr<Work>& work() const { return work_; }
  bool has_blocks() const { return !blocks_.empty(); }
  double seconds() const { return work_ ? work_->seconds() : 0; }  // Zero while it runs.

  // The sum of the squares of its changes to a chunk's master. Only once it is finished, and
  // nothing lags.
  double SquaredChangeOf(int64_t chunk) const {
    return squared_changes_[chunk] + lagging_.SquaredChangeOf(chunk);
  }

  // The share of its updated elements whose weights come from a forecast.
  double early() const { return early_; }

 private:
  bool IsDue(const Chunk& chunk) const;
  void UpdateBlock(const Block& block, const Pages& pages);

  const ShardRoot& root_;
  const StepLog& log_;
  const ExtentList& extents_;
  GradientIntake& gradients_;
  LaggingState& lagging_;
  Forecaster& forecaster_;
  Leases& leases_;
  double early_ = 0;
  std::shared_ptr<Work> work_;
  std::vector<int64_t> blocks_;          // One for each task of the work.
  std::vector<double> squared_changes_;  // By chunk. Each is written by its block's worker.
};

}  // namespace offloadd

#endif  // SERVER_SHARD_UPDATER_H_
