#ifndef BASE_CLOCK_H_
#define BASE_CLOCK_H_

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace offloadd {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline double SecondsSince(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

inline double UnixTime() {
  return Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Returns false, at once, if a stop is asked for.
inline bool SleepUnlessStopped(const std::stop_token& stop, Seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace offloadd

#endif  // BASE_CLOCK_H_
