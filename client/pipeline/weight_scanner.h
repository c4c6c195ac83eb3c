// Fingerprints of the weights on the device.
#ifndef CLIENT_PIPELINE_WEIGHT_SCANNER_H_
#define CLIENT_PIPELINE_WEIGHT_SCANNER_H_

#include <cstdint>
#include <set>
#include <vector>

#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"

namespace offloadd {

// Finds weights that the caller has changed behind the master's back, as `p.data.clamp_()` does. It
// compares each piece's fingerprint with the one taken when the piece was last written or checked.
//
// It borrows the context and the plan, and owns a little device memory. One thread at a time, which
// is the one that unpacks while weights are on their way back. A failed Grow changes nothing. After
// a failed Scan the fingerprints are wrong, and the job must end.
class WeightScanner {
 public:
  WeightScanner(JobContext& context, const Plan& plan, bool enabled)
      : context_(context), plan_(plan), enabled_(enabled) {}

  bool enabled() const { return enabled_; }

  // Makes room for the plan's pieces. Call Scan first, before the plan grows.
  Status Grow();

  // Where a kernel that rewrites `piece` adds its fingerprint, once between scans. May be null.
  uint64_t* Rewriting(int64_t piece);

  // Lets the next scan leave a tensor unread. The caller knows that only the library has written
  // it.
  void SkipOnce(int64_t tensor) { skipped_.insert(tensor); }
  void ForgetSkips() { skipped_.clear(); }

  // Sets the flags of tensors that changed since they were last written or scanned. It runs on the
  // work stream, and waits for it.
  Status Scan(Flags& edited);

 private:
  JobContext& context_;
  const Plan& plan_;
  const bool enabled_;
  Owned sums_;  // On the device, for each piece: as scanned, then as rewritten. Zero between uses.
  std::vector<uint64_t> expected_;
  std::vector<char> rewritten_;
  std::set<int64_t> skipped_;
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_WEIGHT_SCANNER_H_
