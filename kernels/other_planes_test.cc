// A rule that is not in the table, and has more planes than fit in whole tiles: AMSGrad.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/other_planes_test.cc"
#include "hwy/foreach_target.h"
// Highway's own header must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/update_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

constexpr Plane kAmsGradPlanes[] = {{"master"}, {"m"}, {"v"}, {"largest_v"}};

struct AmsGradRule : RuleBase {
  static constexpr StateSchema kSchema{kAmsGradPlanes};

  explicit AmsGradRule(const UpdateSettings& s)
      : RuleBase(s), step_size(static_cast<float>(s.lr)) {}

  // Both betas are one half, and there is no bias correction.
  HWY_INLINE Quotient Advance(Vector g, Vector* state) const {
    state[0] = hn::Mul(hn::Add(state[0], g), All(0.5F));
    state[1] = hn::Mul(hn::MulAdd(g, g, state[1]), All(0.5F));
    state[2] = hn::Max(state[2], state[1]);
    return {state[0], state[2], 1, 0.25F};
  }

  float step_size;
};

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

OFFLOADD_DEFINE_UPDATE_KERNEL(UpdateByAmsGrad, AmsGradRule)

#if HWY_ONCE
#include <deque>

#include "kernels/test_arrays.h"

namespace offloadd {
namespace {

constexpr UpdateRuleRow kAmsGrad = {{{}, "AMSGrad", HWY_NAMESPACE::AmsGradRule::kSchema},
                                    UpdateByAmsGrad};

struct FourPlanes {
  explicit FourPlanes(int64_t count) : slot(DType::kBFloat16, count, 7) {
    arrays = {.slot = slot.data(), .slot_dtype = DType::kBFloat16, .count = count};
    for (int plane = 0; plane < 4; ++plane) {
      arrays.planes[plane] = planes.emplace_back(DType::kFloat32, count, plane).data();
    }
    planes[0].Randomize(1);
    slot.Randomize(2);
  }
  void Update(UndoRecord& undo) const { ApplyUpdate(kAmsGrad, {.lr = 0.1}, arrays, undo); }
  void Update() const {
    UndoRecord undo = {};
    Update(undo);
  }
  auto bytes() const {
    std::vector<std::vector<char>> all = {slot.bytes()};
    for (const TestArray& plane : planes) all.push_back(plane.bytes());
    return all;
  }

  std::deque<TestArray> planes;
  TestArray slot;
  UpdateArrays arrays;
};

TEST(FourPlanes, FollowFp64OnEveryTargetAndLength) {
  ForEachTarget([](int64_t) {
    for (const int64_t count : kLengths) {
      FourPlanes state(count);
      std::vector<std::array<double, 4>> reference(count);
      for (int64_t i = 0; i < count; ++i) reference[i][0] = state.planes[0].Get(i);
      for (int step = 1; step <= 3; ++step) {
        state.slot.Randomize(10 + step);
        for (int64_t i = 0; i < count; ++i) {
          auto& [p, m, v, largest] = reference[i];
          const double g = state.slot.Get(i);
          m = (m + g) / 2;
          v = (v + g * g) / 2;
          largest = std::max(largest, v);
          p -= 0.1 * m / (std::sqrt(largest) + 0.25);
        }
        state.Update();
      }
      for (int64_t i = 0; i < count; ++i) {
        for (int p = 0; p < 4; ++p) ASSERT_NEAR(state.planes[p].Get(i), reference[i][p], 2e-6);
      }
    }
  });
}

TEST(FourPlanes, FinishWithTheSameBitsAfterBeingKilledInsideATile) {
  ForEachTarget([](int64_t) {
    // The slot is written last. With 4095 elements its third page starts in the partial tile.
    for (const int64_t count : {9000, 4095}) {
      FourPlanes calm(count), killed(count);
      TestArray memory(DType::kFloat32, sizeof(UndoRecord) / 4);
      auto& undo = *static_cast<UndoRecord*>(memory.data());
      calm.Update();
      killed.slot.DieOnWritingPage(2, [&] { killed.Update(undo); });
      ASSERT_NE(killed.bytes(), calm.bytes());
      killed.Update(undo);
      EXPECT_EQ(killed.bytes(), calm.bytes());
    }
  });
}

}  // namespace
}  // namespace offloadd
#endif
