#ifndef SERVER_SHARD_ADMISSION_H_
#define SERVER_SHARD_ADMISSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/shard/shard.h"
#include "server/shard/shutdown.h"

namespace offloadd {

// Whether it is a job without a name that has lost its TCP connection. Such a job is kept for a
// grace period, since its trainer may be alive.
bool IsInGracePeriod(Shard& shard);

// Decides when a shard asks the budget for memory, and for what share, in view of the daemon's
// other shards. It holds no memory itself, so a failure leaves what the function that it calls
// leaves. Thread-safe.
class Admission {
 public:
  using ListShards = std::function<std::vector<std::shared_ptr<Shard>>()>;

  // `shutdown` outlives it.
  Admission(ListShards shards, Seconds grace_period, const Shutdown& shutdown)
      : shards_(std::move(shards)), grace_period_(grace_period), shutdown_(shutdown) {}

  // `open` may be of the trainer that replaces a job in its grace period. So if `admit` finds no
  // room, it is called again as each of those is freed or comes back, until the period is over.
  Status Admit(const wire::Open& open, absl::FunctionRef<Status(int64_t bytes_in_grace)> admit,
               const Shard* own = nullptr);

  // The same for a shard that grows. With STORAGE_AUTO, a job's shards on this node take their RAM
  // one at a time, each knowing how many are still to come.
  Status AdmitShare(const Shard& shard, absl::FunctionRef<Status(RamShare)> admit);

  // Calls `admit`. If that finds no room, the shards give back their optional memory, and it is
  // called again. `own`, if any, is the shard whose trainer waits for this, and holds no lock of
  // its parts.
  Status AdmitOverOptional(const Shard* own, absl::FunctionRef<Status()> admit);

  // What the shards would give back.
  int64_t optional_bytes() const;

 private:
  const ListShards shards_;
  const Seconds grace_period_;
  const Shutdown& shutdown_;
  absl::Mutex mutex_;
  std::set<uint64_t> jobs_taking_ram_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // SERVER_SHARD_ADMISSION_H_
