// A TensorInfo's figures for each plane, which are in the fields that have the plane's name.
#ifndef PROTO_PLANE_FIGURES_H_
#define PROTO_PLANE_FIGURES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "proto/offloadd.pb.h"

namespace offloadd {

struct PlaneFigures {
  double norm = 0;
  int64_t non_finite = 0;
};

// The names that have fields, in their order.
std::vector<std::string> PlanesWithFigures();

// For any other name the figures are zero, and setting them does nothing.
PlaneFigures FiguresOf(const v1::TensorInfo& info, const std::string& plane);
void SetFigures(v1::TensorInfo& info, const std::string& plane, PlaneFigures figures);

}  // namespace offloadd

#endif  // PROTO_PLANE_FIGURES_H_
