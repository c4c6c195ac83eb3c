#include "proto/plane_figures.h"

namespace offloadd {

using v1::StateCounts;
using v1::StateNorms;

std::vector<std::string> PlanesWithFigures() {
  std::vector<std::string> names(StateNorms::descriptor()->field_count());
  for (int i = 0; i < std::ssize(names); ++i) names[i] = StateNorms::descriptor()->field(i)->name();
  return names;
}

PlaneFigures FiguresOf(const v1::TensorInfo& info, const std::string& plane) {
  const auto* norm = StateNorms::descriptor()->FindFieldByName(plane);
  const auto* count = StateCounts::descriptor()->FindFieldByName(plane);
  if (norm == nullptr || count == nullptr) return {};
  return {StateNorms::GetReflection()->GetDouble(info.norms(), norm),
          StateCounts::GetReflection()->GetInt64(info.non_finite(), count)};
}

void SetFigures(v1::TensorInfo& info, const std::string& plane, PlaneFigures figures) {
  const auto* norm = StateNorms::descriptor()->FindFieldByName(plane);
  const auto* count = StateCounts::descriptor()->FindFieldByName(plane);
  if (norm == nullptr || count == nullptr) return;
  StateNorms::GetReflection()->SetDouble(info.mutable_norms(), norm, figures.norm);
  StateCounts::GetReflection()->SetInt64(info.mutable_non_finite(), count, figures.non_finite);
}

}  // namespace offloadd
