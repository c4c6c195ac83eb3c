// Read leases: a reader sees one whole step of a shard while training goes on.
#ifndef SERVER_SHARD_LEASES_H_
#define SERVER_SHARD_LEASES_H_

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/shard/block_loop.h"

namespace offloadd {

// The leases on one shard. A reader goes through the blocks in order, and a change to the state
// reaches a block only after every reader has passed it. A reader that holds the change up for too
// long loses its lease. The shard and its readers share this object. Thread-safe.
class Leases {
 public:
  // A trainer has one lease at a time, and inspections run one at a time.
  enum class Holder { kTrainer, kExport, kInspection };
  static constexpr int kMostExports = 4;
  static constexpr Seconds kStallTimeout{60};

  // Only Leases uses the fields, under its mutex.
  class Lease {
    friend class Leases;
    std::shared_ptr<const Layout> layout_;  // Null once it has ended.
    Status end_;
    Holder holder_ = Holder::kExport;
    int64_t blocks_read_ = 0;
    Clock::time_point progress_ = Clock::now();
  };

  // No change is held up for longer than `timeout` without moving on.
  Leases(Pool& pool, Seconds timeout) : pool_(pool), timeout_(timeout) {}

  // No change may be running. A trainer's lease ends its earlier one.
  StatusOr<std::shared_ptr<Lease>> Take(std::shared_ptr<const Layout> layout, Holder holder);

  // Fails if the lease has ended, and what was read since the last call must then be dropped.
  StatusOr<std::shared_ptr<const Layout>> Advance(Lease& lease, int64_t blocks_read);

  void End(Lease& lease, const std::string& why);
  void EndAll(const std::string& why);

  // Starts a loop that changes the state. The one before must be over.
  std::shared_ptr<Work> StartChange(const Layout& layout, BlockLoop loop);

  // Ends the leases that have held a change up for too long. Call it several times a second.
  void EndStalled();

 private:
  void EndLocked(Lease& lease, const std::string& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AllowReadBlocks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Pool& pool_;
  const Seconds timeout_;
  absl::Mutex mutex_;
  std::list<std::shared_ptr<Lease>> leases_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Work> change_ ABSL_GUARDED_BY(mutex_);  // While it is held back.
  std::vector<int64_t> change_blocks_ ABSL_GUARDED_BY(mutex_);
  int64_t allowed_ ABSL_GUARDED_BY(mutex_) = 0;  // How many of those may be changed.
  // When the timeout last started, and what was allowed then.
  Clock::time_point timer_start_ ABSL_GUARDED_BY(mutex_);
  int64_t allowed_at_timer_start_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_LEASES_H_
