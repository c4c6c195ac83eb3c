#include "kernels/state_codec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/dtype.h"

namespace offloadd {
namespace {

constexpr int kMaster = 0, kExpAvg = 1, kExpAvgSq = 2;
constexpr uint16_t kSign = 0x8000;

// Where exp_avg_sq has underflowed, exp_avg is far below any eps, and loses nothing by being cut.
constexpr float kNegligible = 1e-15F;

bool IsInPackedPlanes(const UpdateRule& rule, int state) {
  return rule.is_packed() && state <= kExpAvgSq;
}

float FloatAt(const void* floats, int64_t index) {
  float value = 0;
  memcpy(&value, static_cast<const char*>(floats) + index * sizeof value, sizeof value);
  return value;
}

template <typename Fn>
void FillFloats(void* floats, int64_t count, Fn value_at) {
  for (int64_t i = 0; i < count; ++i) {
    const float value = value_at(i);
    memcpy(static_cast<char*>(floats) + i * sizeof value, &value, sizeof value);
  }
}

float ExpAvgSqOf(uint16_t half) { return Widen(BFloat16{static_cast<uint16_t>(half & ~kSign)}); }
float UnitOf(uint16_t half) { return FloatOfBits(packed::UnitBits(BitsOf(ExpAvgSqOf(half)))); }

float ExpAvgOf(uint32_t word, uint16_t half) {
  const uint32_t code = word & packed::kCodeMask;
  const float size =
      (FloatOfBits((code << packed::kCodeShift) + packed::kOneBits) - 1) * UnitOf(half);
  return (half & kSign) != 0 ? -size : size;
}

bool PackExpAvg(float value, uint32_t& word, uint16_t& half) {
  const uint32_t bits = BitsOf(std::abs(value) / UnitOf(half) + 1) - packed::kOneBits;
  const uint32_t code = (bits + (1 << (packed::kCodeShift - 1))) >> packed::kCodeShift;
  word = (word & ~packed::kCodeMask) | std::min(code, packed::kCodeMask);
  half = (half & ~kSign) | (std::signbit(value) ? kSign : 0);
  return code <= packed::kCodeMask || std::abs(value) < kNegligible;
}

uint32_t PackMaster(float value) {
  const uint32_t bits = BitsOf(std::isnan(value) ? NAN : value);
  return (bits + packed::kCodeMask / 2 + 1) & ~packed::kCodeMask;
}

}  // namespace

PlaneRange PlanesOfState(const UpdateRule& rule, int state) {
  if (IsInPackedPlanes(rule, state)) return {state == kExpAvgSq ? 1 : 0, state == kMaster ? 1 : 2};
  const int plane = state - (rule.states.size() - rule.schema.size());
  return {plane, plane + 1};
}

void DecodeState(const UpdateRule& rule, int state, const PlanePointers& planes, int64_t count,
                 void* floats) {
  const auto* words = static_cast<const uint32_t*>(planes[0]);
  const auto* halves = static_cast<const uint16_t*>(planes[1]);
  if (!IsInPackedPlanes(rule, state)) {
    const int plane = PlanesOfState(rule, state).first;
    const auto* narrow = static_cast<const BFloat16*>(planes[plane]);
    if (rule.schema[plane].encoding == kFloat32Encoding) {
      memcpy(floats, planes[plane], count * sizeof(float));
    } else {
      FillFloats(floats, count, [&](int64_t i) { return Widen(narrow[i]); });
    }
  } else if (state == kMaster) {
    FillFloats(floats, count,
               [&](int64_t i) { return FloatOfBits(words[i] & ~packed::kCodeMask); });
  } else if (state == kExpAvg) {
    FillFloats(floats, count, [&](int64_t i) { return ExpAvgOf(words[i], halves[i]); });
  } else {
    FillFloats(floats, count, [&](int64_t i) { return ExpAvgSqOf(halves[i]); });
  }
}

bool EncodeState(const UpdateRule& rule, int state, const void* floats, int64_t count,
                 const PlanePointers& planes) {
  if (!IsInPackedPlanes(rule, state)) {
    const int plane = PlanesOfState(rule, state).first;
    auto* narrow = static_cast<BFloat16*>(planes[plane]);
    if (rule.schema[plane].encoding == kFloat32Encoding) {
      memcpy(planes[plane], floats, count * sizeof(float));
    } else {
      for (int64_t i = 0; i < count; ++i) narrow[i] = Narrow<BFloat16>(FloatAt(floats, i));
    }
    return true;
  }
  auto* words = static_cast<uint32_t*>(planes[0]);
  auto* halves = static_cast<uint16_t*>(planes[1]);
  bool fits = true;
  for (int64_t i = 0; i < count; ++i) {
    const float value = FloatAt(floats, i);
    if (state == kMaster) {
      words[i] = PackMaster(value) | (words[i] & packed::kCodeMask);
    } else if (state == kExpAvg) {
      fits &= PackExpAvg(value, words[i], halves[i]);
    } else {  // The old exp_avg is about to be replaced, or else it stays as nearly as it can.
      const float exp_avg = ExpAvgOf(words[i], halves[i]);
      halves[i] = Narrow<BFloat16>(value).bits;
      PackExpAvg(exp_avg, words[i], halves[i]);
    }
  }
  return fits;
}

}  // namespace offloadd
