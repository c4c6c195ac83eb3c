#ifndef PROTO_CLOCK_H_
#define PROTO_CLOCK_H_

#include <chrono>

namespace offloadd {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline double SecondsSince(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

}  // namespace offloadd

#endif  // PROTO_CLOCK_H_
