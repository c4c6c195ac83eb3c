#ifndef SERVER_SHARD_FORECASTER_H_
#define SERVER_SHARD_FORECASTER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "server/runtime/idle_work.h"
#include "server/shard/idle_queue.h"
#include "server/shard/lagging_state.h"

namespace offloadd {

// Uses the daemon's idle time during a backward pass to forecast the coming step's weights, and any
// that is left to catch up. All that it keeps is lost in a restart, which only costs time.
//
// Its work runs between Resume and Pause, and then other threads may only take in deliveries. The
// other methods need it paused. All need one thread at a time, but for Complete.
class Forecaster {
 public:
  // All of these outlive it.
  Forecaster(const ShardRoot& root, const StepLog& log, const ExtentList& extents,
             LaggingState& lagging);

  // Resume needs the last update to be finished.
  void Resume();
  void Pause() { idle_.Pause(); }

  // A guess that differs from the last one drops the forecasts.
  void Expect(const wire::Expect& expect);

  // Call the first before a delivery, whose blocks no work then has or gets. Call the second after
  // it, if it was taken.
  void MakeWayFor(const wire::Deliver& deliver);
  void NoteDelivery(const wire::Deliver& deliver);

  // These drop forecasts, and make no more for those segments until they are delivered again.
  void Drop(int64_t begin_segment, int64_t end_segment);
  void DropAll();

  // Makes no more forecasts in this step, and leaves no chunk lagging.
  void FinishLagging();

  // Call it after each commit. It keeps only the forecasts that hold for that step, and returns how
  // many elements they have.
  int64_t Judge();

  // Whether Judge has kept the chunk's forecast. Complete then puts the weights in the slot, and
  // may run on several threads, each for another block.
  bool Holds(int64_t chunk) const {
    return chunk < std::ssize(list_words_) && list_words_[chunk] >= 0;
  }
  void Complete(int64_t chunk, const UpdateArrays& arrays) const;

 private:
  static constexpr int32_t kNone = -1;

  bool AssumedSettingsOf(const wire::Prepare& settings, int group) const;
  std::optional<int64_t> NextTask();
  void RunTask(int64_t task);
  void ForecastBlock(const Block& block);
  bool MayForecast(int64_t chunk) const;
  std::span<uint32_t> ListOf(const Chunk& chunk) const;

  const ShardRoot& root_;
  const StepLog& log_;
  const ExtentList& extents_;
  LaggingState& lagging_;

  std::optional<wire::Expect> expected_;
  std::vector<char> is_last_;        // By segment: its slot has been promised to the daemon.
  std::vector<int32_t> list_words_;  // By chunk: the length of its forecast's list, or kNone.
  IdleQueue queue_;
  IdleWork idle_;  // Last, so that it stops first.
};

}  // namespace offloadd

#endif  // SERVER_SHARD_FORECASTER_H_
