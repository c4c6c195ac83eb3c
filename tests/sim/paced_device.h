// A SIMULATION of a GPU's timing, for benchmarks. Linked in place of the CUDA device, it keeps a
// clock for each stream and takes no CPU time, as a GPU's engines take none. Kernels compute
// nothing, and copies to and from pinned memory move nothing.
#ifndef TESTS_SIM_PACED_DEVICE_H_
#define TESTS_SIM_PACED_DEVICE_H_

#include <mutex>
#include <span>
#include <vector>

#include "base/clock.h"

namespace offloadd::sim {

inline constexpr double kLinkBytesPerSecond = 25e9;  // PCIe 4.0 x16
inline constexpr double kDeviceBytesPerSecond = 1e12;
inline constexpr double kLaunchSeconds = 5e-6;

// A stream or an event. Thread-safe.
class Pace {
 public:
  // Returns when that work will be over.
  Clock::time_point Queue(double seconds) {
    const std::lock_guard lock(mutex_);
    return over_ = std::max(over_, Clock::now()) + duration_cast<Clock::duration>(Seconds(seconds));
  }
  Clock::time_point over() {
    const std::lock_guard lock(mutex_);
    return over_;
  }
  void Follow(Clock::time_point time) {
    const std::lock_guard lock(mutex_);
    over_ = std::max(over_, time);
  }

 private:
  std::mutex mutex_;
  Clock::time_point over_;
};

// All that the devices have pinned, oldest first. A benchmark puts there what copies would have.
std::vector<std::span<char>> PinnedMemory();

}  // namespace offloadd::sim

#endif  // TESTS_SIM_PACED_DEVICE_H_
