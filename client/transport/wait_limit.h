// The limit on how long the library waits for something outside it.
#ifndef CLIENT_TRANSPORT_WAIT_LIMIT_H_
#define CLIENT_TRANSPORT_WAIT_LIMIT_H_

#include "base/clock.h"

namespace offloadd {

// Reads a flag of the caller's, which a signal handler or another thread may set. Null is never
// set.
inline bool IsSet(const volatile int* flag) {
  return flag != nullptr && __atomic_load_n(flag, __ATOMIC_RELAXED) != 0;
}

// A wait ends at the timeout, or soon after the caller has set its flag. Thread-safe.
struct WaitLimit {
  // The longest that a wait may sleep without looking at the flag.
  static constexpr Seconds kPollInterval{0.1};

  bool cancelled() const { return IsSet(cancel); }

  Seconds timeout;
  const volatile int* cancel = nullptr;  // offload_options.cancel
};

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_WAIT_LIMIT_H_
