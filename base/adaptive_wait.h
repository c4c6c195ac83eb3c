#ifndef BASE_ADAPTIVE_WAIT_H_
#define BASE_ADAPTIVE_WAIT_H_

#include <bit>
#include <thread>

#include "base/clock.h"

namespace offloadd {

// Waking a core that sleeps takes tens of microseconds, and a small job's step is a dozen wakes in
// a row. So a place where half of the last eight waits were short polls for a moment before it
// blocks. Not all: one wait of each step spans the trainer's own work. Elsewhere polling would only
// take a core from the update. One thread at a time.
class AdaptiveWait {
 public:
  // `block` must return at once if `ready` holds.
  template <typename Ready, typename Block>
  auto Wait(const Ready& ready, const Block& block) {
    const Clock::time_point start = Clock::now();
    while (std::popcount(were_short_) >= kEnough && !ready() && Clock::now() - start < kShort) {
      std::this_thread::yield();
    }
    auto result = block();
    were_short_ = were_short_ << 1 | (Clock::now() - start < kShort ? 1 : 0);
    return result;
  }

 private:
  static constexpr int kEnough = 4;
  static constexpr Seconds kShort{300e-6};
  uint8_t were_short_ = 0;  // A bit for each wait.
};

}  // namespace offloadd

#endif  // BASE_ADAPTIVE_WAIT_H_
