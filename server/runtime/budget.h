// Admission: memory is promised to a job before any of it is allocated.
#ifndef SERVER_RUNTIME_BUDGET_H_
#define SERVER_RUNTIME_BUDGET_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "base/host.h"
#include "base/status.h"
#include "proto/limits.h"

namespace offloadd {

// Thread-safe. Outlives its grants. An admission that fails leaves the budget as it was.
class Budget {
  struct Release {
    void operator()(Budget* budget) const;
    int64_t bytes, later;
  };

 public:
  // Gives its bytes back when destroyed.
  using Grant = std::unique_ptr<Budget, Release>;

  // `limit` is --memory-limit, or 0.
  Budget(int64_t limit, std::function<Headroom()> headroom)
      : limit_(limit), headroom_(std::move(headroom)) {}

  // If `bytes` fit, calls `allocate`, which must touch all but `later` of them. Those are touched
  // as they are needed, and count as taken throughout. Otherwise returns kResourceExhausted, in a
  // message that starts with `what` and gives the bytes needed and available.
  StatusOr<Grant> Admit(int64_t bytes, const std::string& what,
                        absl::FunctionRef<Status()> allocate, int64_t later = 0);

  // For memory that exists already, whether or not it fits.
  Grant Assume(int64_t bytes, int64_t later = 0);

  // Has `touch` go over [0, bytes) in ascending ranges that start on huge pages. Other processes,
  // such as other daemons, may be taking the same memory. So inside Admit's `allocate` each range
  // is a small part of what is left, and this fails as soon as the admission's rest no longer fits.
  Status Touch(int64_t bytes, absl::FunctionRef<Status(int64_t offset, int64_t count)> touch);

  // Calls `admit`, which must give back what it took if it fails. Daemons that got in each other's
  // way in Touch may all have failed, so they then call it once more, one at a time.
  static Status AdmitAmongDaemons(absl::FunctionRef<Status()> admit);

  static void Merge(Grant& into, Grant more);
  static int64_t BytesOf(const Grant& grant) { return grant ? grant.get_deleter().bytes : 0; }
  int64_t granted() const;
  int64_t promised() const;  // The part of that which is for later.
  int64_t refusals() const { return refusals_; }
  Headroom Available() const;

 private:
  int64_t UntouchedLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Negative if more is promised than is left.
  Headroom HostLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Headroom AvailableLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // For Touch. Both are about the admission that the calling thread is in.
  bool CallerIsAdmitting() const ABSL_LOCKS_EXCLUDED(mutex_);
  StatusOr<int64_t> NextRangeBytes() const ABSL_LOCKS_EXCLUDED(mutex_);

  const int64_t limit_;
  const std::function<Headroom()> headroom_;
  mutable absl::Mutex mutex_;
  std::atomic<int64_t> refusals_ = 0;
  int64_t granted_ ABSL_GUARDED_BY(mutex_) = 0;
  // Granted, but not in what the kernel reports: for later, and to each admission in progress.
  int64_t later_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::thread::id, int64_t> untouched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_BUDGET_H_
