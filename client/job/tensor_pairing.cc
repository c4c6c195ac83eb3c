#include "client/job/tensor_pairing.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace offloadd {
namespace {

// The first few of some tensors, and how many there are.
class ShortList {
 public:
  void Add(const std::string& text) {
    if (++count_ <= 8) absl::StrAppend(&text_, count_ == 1 ? "" : ", ", text);
  }
  std::string After(const char* lead) const {
    if (count_ == 0) return "";
    return absl::StrCat(". ", lead, text_,
                        count_ > 8 ? absl::StrCat(" and ", count_ - 8, " more") : "");
  }

 private:
  std::string text_;
  int64_t count_ = 0;
};

std::string Form(const wire::Tensor& tensor, bool exact) {
  std::string form =
      absl::StrCat("[", absl::StrJoin(tensor.shape(), ", "), "] in group ", tensor.group());
  if (exact) {
    absl::StrAppend(&form, " as ", NameOf(static_cast<DType>(tensor.dtype())), " with ",
                    NameOf(static_cast<DType>(tensor.slot_dtype())), " gradients");
  }
  return form;
}

bool IsUnnamed(const wire::Tensor& tensor) { return tensor.name() == tensor.alias(); }

}  // namespace

StatusOr<std::vector<int64_t>> PairWithSavedTensors(std::span<const TensorSpec> ours,
                                                    std::span<const wire::Tensor> saved,
                                                    const std::string& source,
                                                    const std::vector<int64_t>* steps) {
  const bool exact = steps == nullptr;
  const bool by_alias = std::ranges::all_of(saved, IsUnnamed) ||
                        std::ranges::all_of(ours, IsUnnamed, &TensorSpec::description);
  const auto key = [&](const wire::Tensor& tensor) -> std::string_view {
    return by_alias && !tensor.alias().empty() ? tensor.alias() : tensor.name();
  };
  std::unordered_map<std::string_view, int64_t> unclaimed;
  for (int64_t s = 0; s < std::ssize(saved); ++s) unclaimed.emplace(key(saved[s]), s);
  std::vector<int64_t> found;
  std::vector<bool> claimed(saved.size());
  ShortList missing, unexpected, different;
  for (const TensorSpec& tensor : ours) {
    const auto node = unclaimed.extract(key(tensor.description));
    if (node.empty()) {
      missing.Add(Quoted(tensor.name()));
      continue;
    }
    found.push_back(node.mapped());
    claimed[node.mapped()] = true;
    const std::string here = Form(tensor.description, exact);
    const std::string there = Form(saved[node.mapped()], exact);
    if (here != there)
      different.Add(absl::StrCat(Quoted(tensor.name()), " is ", there, ", not ", here));
  }
  for (size_t s = 0; s < saved.size(); ++s) {
    if (!claimed[s] && (exact || (*steps)[s] > 0)) unexpected.Add(Quoted(saved[s].name()));
  }
  const std::string faults = missing.After("It lacks ") +
                             unexpected.After("The optimizer was not given, or has frozen, ") +
                             different.After("In it, ");
  if (faults.empty()) return found;
  return Invalid(source, " does not fit this optimizer", faults);
}

Status CheckSameRule(const UpdateRule& ours, int64_t saved, const std::string& source) {
  if (saved == static_cast<int64_t>(ours.algorithm)) return {};
  const char* name = IsAlgorithm(saved) ? kUpdateRules[saved].name : "an unknown optimizer";
  return Invalid(source, " is of ", name, ", not ", ours.name);
}

std::string DescriptionOf(const UpdateRule& rule) {
  if (rule.format == StateFormat::kFloat32 && !rule.averaged) return rule.name;
  return absl::StrCat(rule.name, " in state_format \"", NameOf(rule.format), "\"",
                      rule.averaged ? " with an average" : "");
}

Status CheckSameState(const UpdateRule& ours, const wire::Open& made, const std::string& source) {
  RETURN_IF_ERROR(CheckSameRule(ours, made.algorithm(), source));
  if (!NamesKnownRule(made)) return Invalid(source, " has a state_format of a later release");
  if (&RuleOf(made) == &ours) return {};
  return Invalid(source, " is of ", DescriptionOf(RuleOf(made)), ", not ", DescriptionOf(ours),
                 ". To change that, resume it as it is, save a checkpoint, and load that in a job "
                 "of another name");
}

}  // namespace offloadd
