// An estimate of the share of a step in which a GPU computes. docs/performance.md compares it with
// the simulation.
#ifndef CLIENT_CTL_BUSY_ESTIMATE_H_
#define CLIENT_CTL_BUSY_ESTIMATE_H_

#include <cstdint>

namespace offloadd {

struct StepCosts {
  double forward_seconds;  // Of one pass. Its backward pass takes twice as long.
  int passes;
  // What a node's RAM takes to move one byte for each of its trained parameters.
  double seconds_per_byte;
  int64_t state_bytes, slot_bytes;  // Of one parameter.
  bool early;
};

double EstimateBusy(const StepCosts& costs);

}  // namespace offloadd

#endif  // CLIENT_CTL_BUSY_ESTIMATE_H_
