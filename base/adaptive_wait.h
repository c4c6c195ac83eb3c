#ifndef BASE_ADAPTIVE_WAIT_H_
#define BASE_ADAPTIVE_WAIT_H_

#include <bit>
#include <thread>

#include "base/clock.h"

namespace offloadd {

// A wait that polls for a moment before it blocks, if half of its last eight waits were short.
//
// Waking a core that sleeps takes tens of microseconds, which adds up in a run of short requests
// and replies. Half is enough, since such runs are separated by long waits. Where waits are long,
// polling would only take a core from other work. One thread at a time.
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
