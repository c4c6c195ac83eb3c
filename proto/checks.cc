#include "proto/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {

StatusOr<int64_t> CheckTensor(const wire::Tensor& tensor) {
  const auto refuse = [&](const auto&... why) {
    return Invalid("tensor ", Quoted(tensor.name().substr(0, 200)), ": ", why...);
  };
  if (tensor.name().empty() || std::ssize(tensor.name()) > kMaxNameBytes ||
      !IsUtf8(tensor.name())) {
    return refuse("a name is 1 to ", kMaxNameBytes, " bytes of UTF-8");
  }
  if (std::ssize(tensor.alias()) > kMaxNameBytes || !IsUtf8(tensor.alias())) {
    return refuse("an alias is up to ", kMaxNameBytes, " bytes of UTF-8");
  }
  if (tensor.dtype() < 1 || tensor.dtype() > 3) return refuse("unknown dtype ", tensor.dtype());
  if (tensor.slot_dtype() != tensor.dtype() && tensor.slot_dtype() != 1) {
    return refuse("gradients must have the weights' dtype or float32");
  }
  if (tensor.group() < 0 || tensor.group() >= kMaxGroups) {
    return refuse("group ", tensor.group(), " is not between 0 and ", kMaxGroups - 1);
  }
  if (tensor.shape_size() > kMaxDimensions) return refuse("over ", kMaxDimensions, " dimensions");
  int64_t elements = 1;
  for (const int64_t size : tensor.shape()) {
    if (size < 0) return refuse("a dimension is negative");
    if (__builtin_mul_overflow(elements, size, &elements) || elements > kMaxElements) {
      return refuse("over ", kMaxElements, " elements");
    }
  }
  return elements;
}

Status CheckPrepare(const wire::Prepare& prepare, int64_t groups) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  if (prepare.groups_size() < groups || prepare.groups_size() > kMaxGroups) {
    return Invalid("the step has settings for ", prepare.groups_size(), " groups; the tensors use ",
                   groups, " and the limit is ", kMaxGroups);
  }
  for (int i = 0; i < prepare.groups_size(); ++i) {
    const wire::Group& group = prepare.groups(i);
    const struct {
      const char* name;
      double value, bound;
    } settings[] = {{"lr", group.lr(), kLargest},
                    {"beta1", group.beta1(), 1},
                    {"beta2", group.beta2(), 1},
                    {"eps", group.eps(), kLargest},
                    {"weight_decay", group.weight_decay(), kLargest},
                    {"dampening", group.dampening(), kLargest},
                    {"lr_decay", group.lr_decay(), kLargest},
                    {"initial_sum", group.initial_sum(), kLargest}};
    for (const auto& [name, value, bound] : settings) {
      if (!(value >= 0 && value < bound)) {
        return Invalid("group ", i, ": ", name, " is ", value, "; it must be at least 0 and ",
                       bound == 1 ? "below 1" : "finite");
      }
    }
  }
  if (!(prepare.loss_scale() > 1 / kLargest && prepare.loss_scale() < kLargest)) {
    return Invalid("the loss scale is ", prepare.loss_scale(), "; it must be positive and finite");
  }
  if (!(prepare.average_decay() >= 0 && prepare.average_decay() < 1)) {
    return Invalid("average_decay is ", prepare.average_decay(),
                   "; it must be at least 0 and below 1");
  }
  if (std::ssize(prepare.extra()) > kMaxExtraBytes) {
    return Invalid("extra has ", prepare.extra().size(), " bytes; the limit is ", kMaxExtraBytes);
  }
  if (std::ssize(prepare.notes()) > kMaxExtraBytes || !IsUtf8(prepare.notes())) {
    return Invalid("notes are up to ", kMaxExtraBytes, " bytes of UTF-8");
  }
  if (!(prepare.max_grad_norm() >= 0 && prepare.max_grad_norm() < kLargest) ||
      std::ssize(prepare.sent()) > kMaxTensors || prepare.bucket_order_size() > kMaxSegments ||
      prepare.edited_tensors_size() > kMaxTensors) {
    return Invalid("max_grad_norm or the step's lists are out of range");
  }
  return {};
}

Status CheckBetas(const wire::Prepare& prepare, const UpdateRule& rule) {
  // Beyond this, rounding to bf16 adds more noise to a moment than a fifth of its size.
  constexpr double kLargestNarrowBeta = 0.9999;
  for (int i = 0; i < prepare.groups_size() && rule.format != StateFormat::kFloat32; ++i) {
    const double beta1 = prepare.groups(i).beta1(), beta2 = prepare.groups(i).beta2();
    const auto refuse = [&](const char* why, StateFormat instead) {
      const std::string what = rule.algorithm == Algorithm::kSgd
                                   ? absl::StrCat("a momentum of ", beta1)
                                   : absl::StrCat("betas (", beta1, ", ", beta2, ")");
      return Invalid("group ", i, ": state_format \"", NameOf(rule.format),
                     "\" cannot hold the state for ", what, ", since ", why, ": use \"",
                     NameOf(instead), "\"");
    };
    if (std::max(beta1, beta2) > kLargestNarrowBeta) {
      return refuse("its limit is 0.9999", StateFormat::kFloat32);
    }
    // By the Cauchy-Schwarz inequality, this bounds the square of exp_avg / sqrt(exp_avg_sq).
    const double bound = std::pow(1 - beta1, 2) * beta2 / ((1 - beta2) * (beta2 - beta1 * beta1));
    if (rule.is_packed() && !(beta1 * beta1 < beta2 && std::sqrt(bound) <= packed::kLargestRatio)) {
      return refuse("they let exp_avg exceed 11 times the root of exp_avg_sq",
                    StateFormat::kBFloat16);
    }
  }
  return {};
}

int IndexOfState(const UpdateRule& rule, int64_t state) {
  const int own = rule.states.size() - (rule.averaged ? 1 : 0);
  if (state == wire::STATE_AVERAGE) return rule.averaged ? own : -1;
  const int64_t index = state - wire::STATE_MASTER;
  return index >= 0 && index < own ? static_cast<int>(index) : -1;
}

wire::State StateAt(const UpdateRule& rule, int index) {
  if (rule.averaged && index + 1 == rule.states.size()) return wire::STATE_AVERAGE;
  return static_cast<wire::State>(wire::STATE_MASTER + index);
}

Status CheckJobName(const std::string& name) {
  if (std::ssize(name) <= kMaxNameBytes && IsUtf8(name)) return {};
  return Invalid("a job's name is up to ", kMaxNameBytes, " bytes of UTF-8");
}

}  // namespace offloadd
