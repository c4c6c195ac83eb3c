#ifndef PROTO_LINGER_H_
#define PROTO_LINGER_H_

#include <thread>

#include "proto/clock.h"

namespace offloadd {

// Waking a core that sleeps takes tens of microseconds, and a small job's step is a dozen wakes in
// a row. So a place where the last few waits were all short polls for a moment before it blocks.
// Elsewhere that would only take a core from the update. One thread at a time.
class Linger {
 public:
  // `block` must return at once if `ready` holds.
  template <typename Ready, typename Block>
  auto Wait(const Ready& ready, const Block& block) {
    const Clock::time_point start = Clock::now();
    while (short_waits_ == kEnough && !ready() && Clock::now() - start < kPolling) {
      std::this_thread::yield();
    }
    auto result = block();
    short_waits_ = Clock::now() - start < kShort ? std::min(short_waits_ + 1, kEnough) : 0;
    return result;
  }

 private:
  static constexpr int kEnough = 4;
  static constexpr Seconds kPolling{60e-6}, kShort{400e-6};
  int short_waits_ = 0;
};

}  // namespace offloadd

#endif  // PROTO_LINGER_H_
