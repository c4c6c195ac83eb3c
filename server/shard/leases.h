// Read leases: a reader sees one whole step of a shard while training goes on.
#ifndef SERVER_SHARD_LEASES_H_
#define SERVER_SHARD_LEASES_H_

#include <list>

#include "server/shard/block_loop.h"

namespace offloadd {

// The leases on one shard. A reader goes through the blocks in order, and a change to the state
// trails the slowest reader. One that stalls it is failed. Thread-safe.
class Leases {
 public:
  // A trainer has one lease at a time, and inspections take turns.
  enum class Holder { kTrainer, kExport, kInspection };
  static constexpr int kMostExports = 4;
  static constexpr Seconds kStallPatience{60};

  class Lease {
    friend class Leases;
    std::shared_ptr<const Layout> layout_;  // Null once it has ended.
    Status end_;
    Holder holder_ = Holder::kExport;
    int64_t blocks_read_ = 0;
    Clock::time_point progress_ = Clock::now();
  };

  // No change is held up for longer than `patience` without moving on.
  Leases(Pool& pool, Seconds patience) : pool_(pool), patience_(patience) {}

  // No change may be running. A trainer's lease ends its earlier one.
  StatusOr<std::shared_ptr<Lease>> Take(std::shared_ptr<const Layout> layout, Holder holder);

  // Fails if the lease has ended, and what was read since the last call must then be dropped.
  StatusOr<std::shared_ptr<const Layout>> Advance(Lease& lease, int64_t blocks_read);

  void End(Lease& lease, const std::string& why);
  void EndAll(const std::string& why);

  // Starts a sweep that changes the state. The one before must be over.
  std::shared_ptr<Work> StartChange(const Layout& layout, Sweep sweep);

  // Call often.
  void EndStalled();

 private:
  void EndLocked(Lease& lease, const std::string& why);
  void LetChangeOn();

  Pool& pool_;
  const Seconds patience_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Lease>> leases_;
  std::shared_ptr<Work> change_;  // While it is held back.
  std::vector<int64_t> change_blocks_;
  int64_t allowed_ = 0;
  int64_t milestone_ = 0;
  Clock::time_point milestone_at_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_LEASES_H_
