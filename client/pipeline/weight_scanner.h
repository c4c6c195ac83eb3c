#ifndef CLIENT_PIPELINE_WEIGHT_SCANNER_H_
#define CLIENT_PIPELINE_WEIGHT_SCANNER_H_

#include <set>

#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"

namespace offloadd {

// Finds weights that the caller has changed behind the master's back, as `p.data.clamp_()` does. It
// compares each piece's fingerprint with the one taken when the piece was last written or checked.
class WeightWatch {
 public:
  WeightWatch(Rig& rig, const Plan& plan, bool enabled)
      : rig_(rig), plan_(plan), enabled_(enabled) {}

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
  Rig& rig_;
  const Plan& plan_;
  const bool enabled_;
  Owned sums_;  // On the device, for each piece: as scanned, then as rewritten. Zero between uses.
  std::vector<uint64_t> expected_;
  std::vector<char> rewritten_;
  std::set<int64_t> skipped_;
};

}  // namespace offloadd

#endif  // CLIENT_PIPELINE_WEIGHT_SCANNER_H_
