// How an optimizer's states are encoded in planes. Each element is encoded by itself.
//
// Checkpoints hold these encodings, so none may ever change. docs/state-formats.md describes them.
#ifndef KERNELS_STATE_FORMAT_H_
#define KERNELS_STATE_FORMAT_H_

#include <cstdint>

#include "kernels/state_schema.h"

namespace offloadd {

// The numbers are those of the wire contract and the C API.
enum class StateFormat { kFloat32, kBFloat16, kCompact };

inline constexpr const char* kStateFormatNames[] = {"fp32", "bf16", "compact"};

constexpr bool IsStateFormat(int64_t number) {
  return number >= 0 && number < std::ssize(kStateFormatNames);
}
constexpr const char* NameOf(StateFormat format) {
  return kStateFormatNames[static_cast<int>(format)];
}

inline constexpr Plane kAveragePlane = {"average"};

// Adam's three states in 48 bits. The first plane has the upper 24 bits of the fp32 master, and
// below them a code for the size of exp_avg. The second has exp_avg_sq as bf16, whose sign bit is
// that of exp_avg.
//
// Adam's betas bound |exp_avg| / sqrt(exp_avg_sq). So exp_avg is measured in a unit that is a power
// of two near sqrt(exp_avg_sq) / 16. The code is 1 + |exp_avg| / unit, as a float with 3 bits of
// exponent and 5 of fraction.
namespace packed {

inline constexpr Plane kPlanes[] = {{"master_and_exp_avg", {"U32", 4}},
                                    {"exp_avg_sq_and_sign", {"U16", 2}}};

inline constexpr uint32_t kCodeMask = 0xFF;
inline constexpr int kCodeShift = 18;             // From a code's place in a float's bits.
inline constexpr uint32_t kOneBits = 0x3F800000;  // Also masks half of a float's exponent.
inline constexpr uint32_t kUnitBias = 60 << 23;

// A code reaches 251 units, which is this many times sqrt(exp_avg_sq) at the least.
inline constexpr double kLargestRatio = 11;

constexpr uint32_t UnitBits(uint32_t exp_avg_sq_bits) {
  return (exp_avg_sq_bits >> 1 & kOneBits) + kUnitBias;
}

}  // namespace packed

// For states other than Adam's, the compact format is the same as the bf16 one.
constexpr bool IsPacked(StateSchema states, StateFormat format) {
  return format == StateFormat::kCompact && states.Find("exp_avg_sq") == 2 && states.size() == 3;
}

// Owns the planes of a schema.
struct PlaneList {
  constexpr StateSchema schema() const { return {planes, size}; }

  Plane planes[kMaxPlanes] = {};
  size_t size = 0;
};

// The planes that hold an update rule's `states`, and after them the average if there is one.
constexpr PlaneList StoredPlanes(StateSchema states, StateFormat format, bool averaged) {
  PlaneList list;
  const bool is_packed = IsPacked(states, format);
  for (Plane plane : is_packed ? StateSchema(packed::kPlanes) : states) {
    if (format != StateFormat::kFloat32 && !is_packed && list.size > 0)
      plane.encoding = {"BF16", 2};
    list.planes[list.size++] = plane;
  }
  if (averaged) list.planes[list.size++] = kAveragePlane;
  return list;
}

}  // namespace offloadd

#endif  // KERNELS_STATE_FORMAT_H_
