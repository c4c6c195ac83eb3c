// A tensor's state in any format, with values like those of a fine-tune, for the kernel tests.
#ifndef KERNELS_TEST_STATE_H_
#define KERNELS_TEST_STATE_H_

#include <cmath>
#include <deque>

#include "kernels/state_codec.h"
#include "kernels/test_arrays.h"
#include "kernels/update.h"

namespace offloadd {

struct TestState {
  static constexpr int64_t kFirstPlace = 77;

  // The slot starts `shift` elements after a page.
  TestState(const UpdateSettings& settings, DType dtype, int64_t count, int64_t shift = 3)
      : rule(RuleOf(settings.algorithm, settings.format, settings.averaged)),
        slot(dtype, count, shift),
        spare(dtype, count, 5),
        arrays{.slot = slot.data(), .slot_dtype = dtype, .count = count, .place = kFirstPlace} {
    for (int p = 0; p < rule.schema.size(); ++p) {
      const DType size = rule.schema.BytesIn(p) == 4 ? DType::kFloat32 : DType::kBFloat16;
      arrays.planes[p] = planes.emplace_back(size, count, p).data();
    }
    std::mt19937 random(1);
    std::vector<float> master(count);
    for (float& value : master) value = std::normal_distribution<float>(0, 0.05)(random);
    EncodeState(rule, 0, master.data(), count, arrays.planes);
  }

  // They span five decades, and some are zero or huge.
  void DrawGradients(uint32_t seed) {
    std::mt19937 random(seed);
    for (int64_t i = 0; i < arrays.count; ++i) {
      const float size = random() % 50 == 0 ? 3000 : random() % 20 == 0 ? 0 : 1;
      slot.Set(i, size * std::pow(0.1F, i % 5) * std::normal_distribution<float>()(random));
    }
  }

  void Update(const UpdateSettings& settings) const {
    UndoRecord undo = {};
    ApplyUpdate(settings, arrays, undo);
  }

  std::vector<float> Decoded(int state) const {
    std::vector<float> values(arrays.count);
    DecodeState(rule, state, arrays.planes, arrays.count, values.data());
    return values;
  }

  auto state_bytes() const {
    std::vector<std::vector<char>> all;
    all.reserve(planes.size());
    for (const TestArray& plane : planes) all.push_back(plane.bytes());
    return all;
  }

  const UpdateRule& rule;
  std::deque<TestArray> planes;
  TestArray slot, spare;
  UpdateArrays arrays;
};

// For a TestState of `count` elements. Some are shorter than a vector, and some longer than a tile.
inline std::vector<PlaceRun> DrawRuns(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<PlaceRun> runs;
  for (PlaceRun run = {}; run.end < TestState::kFirstPlace + count;) {
    run.end += 1 + static_cast<int64_t>(random() % (random() % 2 == 0 ? 9 : 150));
    run.shift += static_cast<int64_t>(random() % 5000);
    runs.push_back(run);
  }
  runs.back().end = INT64_MAX;
  return runs;
}

inline UpdateSettings SettingsOf(const UpdateRule& variant) {
  return {.algorithm = variant.algorithm,
          .lr = 1e-4,
          .weight_decay = 0.1,
          .format = variant.format,
          .averaged = variant.averaged,
          .average_decay = 0.9,
          .tensor_elements = 12345};
}

}  // namespace offloadd

#endif  // KERNELS_TEST_STATE_H_
