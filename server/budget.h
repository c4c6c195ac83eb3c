// Admission: memory is promised to a job before any of it is allocated.
#ifndef SERVER_BUDGET_H_
#define SERVER_BUDGET_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "proto/host.h"
#include "proto/limits.h"
#include "proto/status.h"

namespace offloadd {

// Thread-safe. Outlives its grants.
class Budget {
  struct Release {
    void operator()(Budget* budget) const;
    int64_t bytes;
  };

 public:
  // Gives its bytes back when destroyed.
  using Grant = std::unique_ptr<Budget, Release>;

  // `limit` is --memory-limit, or 0.
  Budget(int64_t limit, std::function<Headroom()> headroom)
      : limit_(limit), headroom_(std::move(headroom)) {}

  // If `bytes` fit, calls `allocate`, which must touch them. Otherwise returns kResourceExhausted,
  // in a message that starts with `what` and gives the bytes needed and available.
  StatusOr<Grant> Admit(int64_t bytes, const std::string& what,
                        absl::FunctionRef<Status()> allocate);

  // For memory that exists already, whether or not it fits.
  Grant Assume(int64_t bytes);

  static int64_t BytesOf(const Grant& grant) { return grant ? grant.get_deleter().bytes : 0; }
  int64_t granted() const;
  int64_t refusals() const { return refusals_; }
  Headroom Available() const;

 private:
  Headroom AvailableLocked() const;

  const int64_t limit_;
  const std::function<Headroom()> headroom_;
  mutable std::mutex mutex_;
  std::atomic<int64_t> refusals_ = 0;
  int64_t granted_ = 0;
  int64_t untouched_ = 0;  // Granted, but not yet in what the kernel reports.
};

}  // namespace offloadd

#endif  // SERVER_BUDGET_H_
