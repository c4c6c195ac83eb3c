#ifndef SERVER_SHARD_IDLE_QUEUE_H_
#define SERVER_SHARD_IDLE_QUEUE_H_

#include <cstdint>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace offloadd {

// The blocks that wait for the early update's idle work, and those that are in it. Thread-safe.
// Add a block only if it is neither, so that no two threads ever work on one block.
class IdleQueue {
 public:
  struct Task {
    int64_t block;
    bool forecasts;  // Otherwise it only catches up.
  };

  void AddForecast(int64_t block, bool lags);

  // These wait for all forecasts. They replace those that were waiting, and go from the highest
  // block down with `descends`.
  void SetCatchUps(std::set<int64_t> blocks, bool descends);

  // End must follow for the task's block.
  std::optional<Task> Take();
  void End(int64_t block);

  // Takes these blocks out of the queue, and waits until no task has any of them.
  void Withdraw(int64_t first_block, int64_t end_block);

  void DropForecasts();
  bool empty() const;

 private:
  struct Waiting {  // For a forecast. The least goes first.
    bool operator<(const Waiting& other) const {
      return std::tie(is_caught_up, rank, block) <
             std::tie(other.is_caught_up, other.rank, other.block);
    }

    // A block that lags has to catch up before the commit anyway, which shares the forecast's pass.
    bool is_caught_up;
    // An order in which any first part is spread evenly over the model. Where time allows only some
    // forecasts, every layer so gets its share, and the update keeps pace with the forward pass.
    uint32_t rank;
    int64_t block;
  };

  static Waiting WaitingOf(int64_t block, bool lags) {
    return {!lags, static_cast<uint32_t>(block) * 0x9E3779B1, block};
  }

  mutable absl::Mutex mutex_;
  std::set<Waiting> forecasts_ ABSL_GUARDED_BY(mutex_);
  std::set<int64_t> catch_ups_ ABSL_GUARDED_BY(mutex_);
  bool descends_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<int64_t> taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // SERVER_SHARD_IDLE_QUEUE_H_
