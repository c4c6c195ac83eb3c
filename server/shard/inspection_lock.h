#ifndef SERVER_SHARD_INSPECTION_LOCK_H_
#define SERVER_SHARD_INSPECTION_LOCK_H_

#include <memory>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/clock.h"

namespace offloadd {

// Lets one inspection at a time read a job. Unlike a mutex, it is waited for with a timeout.
// Thread-safe. Outlives its holds.
class InspectionLock {
  struct Release {
    void operator()(InspectionLock* self) const {
      const absl::MutexLock lock(&self->mutex_);
      self->free_ = true;
    }
  };

 public:
  using Hold = std::unique_ptr<InspectionLock, Release>;

  // Returns null if another has held it throughout `timeout`.
  Hold Take(Seconds timeout) {
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&free_), absl::Seconds(timeout.count())))
      return {};
    free_ = false;
    return Hold(this);
  }

 private:
  absl::Mutex mutex_;
  bool free_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_INSPECTION_LOCK_H_
