// The one table of update rules, which gives each rule's name, planes and kernel.
//
// To add a rule, write its arithmetic in kernels/rules/, include that file in kernels/update.cc,
// and give it a number and a row here.
#ifndef KERNELS_UPDATE_RULES_H_
#define KERNELS_UPDATE_RULES_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/state_format.h"

namespace offloadd {

// A rule's row in the table. The numbers are those of the wire contract and the C API.
enum class Algorithm { kAdam, kSgd, kAdagrad, kLion };

// A rule, and the way in which a job keeps its state. The table's rows have fp32 and no average.
struct UpdateRule {
  constexpr bool is_packed() const { return schema[0].encoding != kFloat32Encoding; }

  Algorithm algorithm;
  const char* name;             // Checkpoints store it, so it never changes.
  StateSchema schema;           // The planes that are stored.
  StateSchema states = schema;  // What they decode to: the master first, and any average last.
  StateFormat format = StateFormat::kFloat32;
  bool averaged = false;
};

inline constexpr Plane kAdamPlanes[] = {{"master"}, {"exp_avg"}, {"exp_avg_sq"}};
// SGD's momentum and Adagrad's sum have the name of Adam's first moment too.
inline constexpr Plane kOneStatePlanes[] = {{"master"}, {"exp_avg"}};

struct KernelTask;
struct UpdateArrays;
struct UndoRecord;

// Works on arrays that hold whole tiles, the first of which has the number `first_tile` in `undo`.
// Call it through the functions of kernels/update.h.
using UpdateKernel = double(const KernelTask& task, const UpdateArrays& arrays, int64_t first_tile,
                            UndoRecord& undo);
UpdateKernel UpdateByAdam, UpdateBySgd, UpdateByAdagrad, UpdateByLion;

struct UpdateRuleRow {
  UpdateRule rule;
  UpdateKernel* kernel;
};

// The table exists only at compile time, so that the client library need not link the kernels.
consteval auto UpdateRuleTable() {
  return std::to_array<UpdateRuleRow>({
      {{Algorithm::kAdam, "Adam", StateSchema(kAdamPlanes)}, UpdateByAdam},
      {{Algorithm::kSgd, "SGD", StateSchema(kOneStatePlanes)}, UpdateBySgd},
      {{Algorithm::kAdagrad, "Adagrad", StateSchema(kOneStatePlanes)}, UpdateByAdagrad},
      {{Algorithm::kLion, "Lion", StateSchema(kOneStatePlanes)}, UpdateByLion},
  });
}

// The table without its kernels.
inline constexpr auto kUpdateRules = []() consteval {
  std::array<UpdateRule, UpdateRuleTable().size()> rules;
  std::ranges::transform(UpdateRuleTable(), rules.begin(), &UpdateRuleRow::rule);
  return rules;
}
();

constexpr bool IsAlgorithm(int64_t number) {
  return number >= 0 && number < std::ssize(kUpdateRules);
}

inline constexpr size_t kVariantsOfARule = 2 * std::size(kStateFormatNames);

// Each rule in each format, without and with the average.
inline constexpr auto kVariantPlanes = []() consteval {
  std::array<PlaneList, kUpdateRules.size()* kVariantsOfARule> lists = {};
  for (size_t i = 0; i < lists.size(); ++i) {
    const auto format = static_cast<StateFormat>(i % kVariantsOfARule / 2);
    lists[i] = StoredPlanes(kUpdateRules[i / kVariantsOfARule].schema, format, i % 2 == 1);
  }
  return lists;
}
();
inline constexpr auto kRuleVariants = []() consteval {
  std::array<UpdateRule, kVariantPlanes.size()> variants;
  for (size_t i = 0; i < variants.size(); ++i) {
    variants[i] = kUpdateRules[i / kVariantsOfARule];
    variants[i].schema = kVariantPlanes[i].schema();
    variants[i].states = kVariantPlanes[i - i % kVariantsOfARule + i % 2].schema();
    variants[i].format = static_cast<StateFormat>(i % kVariantsOfARule / 2);
    variants[i].averaged = i % 2 == 1;
  }
  return variants;
}
();

constexpr const UpdateRule& RuleOf(Algorithm algorithm, StateFormat format = StateFormat::kFloat32,
                                   bool averaged = false) {
  return kRuleVariants[static_cast<size_t>(algorithm) * kVariantsOfARule +
                       2 * static_cast<size_t>(format) + (averaged ? 1 : 0)];
}

static_assert(std::ranges::all_of(kUpdateRules,
                                  [](const UpdateRule& r) {
                                    return RuleOf(r.algorithm).algorithm == r.algorithm;
                                  }),
              "the rows are in the order of their numbers");

}  // namespace offloadd

#endif  // KERNELS_UPDATE_RULES_H_
