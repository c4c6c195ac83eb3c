// The one table of update rules, which gives each rule's name, planes and kernel.
//
// To add a rule, write its arithmetic in kernels/rules/, include that file in kernels/update.cc,
// and give it a number and a row here.
#ifndef KERNELS_UPDATE_RULES_H_
#define KERNELS_UPDATE_RULES_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/state_schema.h"

namespace offloadd {

// A rule's row in the table. The numbers are those of the wire contract and the C API.
enum class Algorithm { kAdam, kSgd, kAdagrad, kLion };

struct UpdateRule {
  Algorithm algorithm;
  const char* name;    // Checkpoints store it, so it never changes.
  StateSchema schema;  // The first plane is the master weight.
};

inline constexpr Plane kAdamPlanes[] = {{"master"}, {"exp_avg"}, {"exp_avg_sq"}};
// SGD's momentum and Adagrad's sum have the name of Adam's first moment too.
inline constexpr Plane kOneStatePlanes[] = {{"master"}, {"exp_avg"}};

struct UpdateArrays;
struct UpdateSettings;
struct UndoRecord;

// Updates arrays that hold whole tiles, the first of which has the number `first_tile` in `undo`.
// Call it through ApplyUpdate, in kernels/update.h.
using UpdateKernel = double(const UpdateSettings& settings, const UpdateArrays& arrays,
                            int64_t first_tile, UndoRecord& undo);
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
  std::array<UpdateRule, UpdateRuleTable().size()> rules = {};
  std::ranges::transform(UpdateRuleTable(), rules.begin(), &UpdateRuleRow::rule);
  return rules;
}
();

constexpr bool IsAlgorithm(int64_t number) {
  return number >= 0 && number < std::ssize(kUpdateRules);
}

constexpr const UpdateRule& RuleOf(Algorithm algorithm) {
  return kUpdateRules[static_cast<size_t>(algorithm)];
}

static_assert(std::ranges::all_of(kUpdateRules,
                                  [](const UpdateRule& r) { return &RuleOf(r.algorithm) == &r; }),
              "the rows are in the order of their numbers");
static_assert(std::ranges::all_of(kUpdateRules,
                                  [](const UpdateRule& r) { return r.schema.IsAllFloat32(); }),
              "a session's reads and writes, and inspection, do not decode other encodings");

}  // namespace offloadd

#endif  // KERNELS_UPDATE_RULES_H_
