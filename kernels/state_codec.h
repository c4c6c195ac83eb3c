// Reading and writing one state of an optimizer as fp32, whatever its format. `state` indexes
// `rule.states`, and `planes` are those of `rule.schema`. The floats need no alignment.
#ifndef KERNELS_STATE_CODEC_H_
#define KERNELS_STATE_CODEC_H_

#include <cstdint>

#include "kernels/update_rules.h"

namespace offloadd {

void DecodeState(const UpdateRule& rule, int state, const PlanePointers& planes, int64_t count,
                 void* floats);

// Rounds to nearest, so what DecodeState gave is encoded as it was. In packed planes, exp_avg is
// measured by exp_avg_sq, which must therefore be encoded first. Returns false if a value was too
// large for that measure, and was cut to the largest that fits.
bool EncodeState(const UpdateRule& rule, int state, const void* floats, int64_t count,
                 const PlanePointers& planes);

// The planes that DecodeState reads for a state are those from `first` to before `end`.
struct PlaneRange {
  int first, end;
};
PlaneRange PlanesOfState(const UpdateRule& rule, int state);

}  // namespace offloadd

#endif  // KERNELS_STATE_CODEC_H_
