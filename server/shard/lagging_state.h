#ifndef SERVER_SHARD_LAGGING_STATE_H_
#define SERVER_SHARD_LAGGING_STATE_H_

#include <cstdint>
#include <vector>

#include "kernels/update.h"
#include "server/shard/block_loop.h"
#include "server/shard/extent_list.h"

namespace offloadd {

// The part of the early update that outlives the daemon. Forecaster decides when to use it.
//
// A chunk "lags" if the trainer has had its weights for the committed step, while its state is
// still that of the step before. Its gradient is then committed state, and lies in its sums if the
// shard has those, and otherwise in its spare slot. No chunk lags when the next step is committed.
//
// Without sums, a forecast overwrites the gradient in the slot, so it first "moves" that to the
// spare slot. The same pass applies the lagging step, which frees that place. One store to the
// chunk's StageRecord ends both, and until then the block's undo record can resume the pass.
//
// Only extents with spare memory take part, and their stores are in RAM, so nothing here can fail.
// Methods for one chunk or block may run on several threads, each for another block. The others
// need one thread at a time, and no update may be running.
class LaggingState {
 public:
  // All three outlive it.
  LaggingState(const ShardRoot& root, const StepLog& log, const ExtentList& extents)
      : root_(root), log_(log), extents_(extents) {}

  // Finishes the changes that a kill has cut short. Call it before any other change.
  void Recover();

  bool Lags(const Chunk& chunk) const;
  bool Lags(const Block& block) const;
  bool IsMoved(const Chunk& chunk, int64_t sequence) const;

  // For the next step's gradient. It applies any step that lags, and fills `forecast`.
  void RunForecast(int64_t chunk, Forecast& forecast);

  // Call it once the committed step's weights are in the slot, from a forecast.
  void MarkReleased(const Chunk& chunk) const;

  void CatchUp(const Block& block);
  void CatchUpAll();

  // Puts the gradients that were moved for the next step back in their slots.
  void MoveAllBack();

  // Both are about the committed step. Call the first before any chunk is released in it.
  void BeginStep() { squared_changes_.assign(extents_.layout().chunks.size(), 0); }
  double SquaredChangeOf(int64_t chunk) const { return squared_changes_[chunk]; }

 private:
  StageRecord* StageOf(const Chunk& chunk) const;  // Null without spare memory.
  UpdateArrays ArraysWithSpare(const Chunk& chunk) const;
  void CatchUpChunk(int64_t index);
  void Move(int64_t index, Forecast* forecast);

  const ShardRoot& root_;
  const StepLog& log_;
  const ExtentList& extents_;
  std::vector<double> squared_changes_;  // By chunk. Each is written by its block's worker.
};

}  // namespace offloadd

#endif  // SERVER_SHARD_LAGGING_STATE_H_
