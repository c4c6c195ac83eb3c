#include "proto/merge.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "proto/plane_figures.h"

namespace offloadd {
namespace {

void MergeHistogram(const v1::Histogram& part, v1::Histogram& whole) {
  whole.set_zeros(whole.zeros() + part.zeros());
  std::map<int, int64_t> bins;
  for (const v1::Histogram* each : {&part, &std::as_const(whole)}) {
    for (int i = 0; i < each->counts_size(); ++i)
      bins[each->first_exponent() + i] += each->counts(i);
  }
  if (bins.empty()) return;
  whole.clear_counts();
  whole.set_first_exponent(bins.begin()->first);
  for (int e = bins.begin()->first; e <= bins.rbegin()->first; ++e) whole.add_counts(bins[e]);
}

void MergeTensor(const v1::TensorInfo& part, v1::TensorInfo& whole) {
  whole.set_elements_here(whole.elements_here() + part.elements_here());
  whole.set_non_finite_gradients(whole.non_finite_gradients() + part.non_finite_gradients());
  if (part.has_gradient_norm() && whole.has_gradient_norm()) {
    whole.set_gradient_norm(std::hypot(whole.gradient_norm(), part.gradient_norm()));
    whole.set_update_norm(std::hypot(whole.update_norm(), part.update_norm()));
  } else {
    whole.clear_gradient_norm();
    whole.clear_update_norm();
  }
  if (!part.has_norms()) return;
  for (const std::string& plane : PlanesWithFigures()) {
    const PlaneFigures a = FiguresOf(whole, plane), b = FiguresOf(part, plane);
    SetFigures(whole, plane, {std::hypot(a.norm, b.norm), a.non_finite + b.non_finite});
  }
  for (int i = 0; i < std::min(part.histograms_size(), whole.histograms_size()); ++i) {
    MergeHistogram(part.histograms(i), *whole.mutable_histograms(i));
  }
}

}  // namespace

void MergeJob(const v1::Job& part, v1::Job& whole) {
  if (whole.shards().empty()) {
    whole = part;
    return;
  }
  whole.mutable_shards()->MergeFrom(part.shards());
  std::stable_sort(whole.mutable_shards()->pointer_begin(), whole.mutable_shards()->pointer_end(),
                   [](const v1::Shard* a, const v1::Shard* b) {
                     return std::pair(a->model_parallel_rank(), a->rank()) <
                            std::pair(b->model_parallel_rank(), b->rank());
                   });
}

void MergeInspection(const v1::InspectJobResponse& part, v1::InspectJobResponse& whole) {
  MergeJob(part.job(), *whole.mutable_job());
  whole.set_step(part.step());
  whole.set_sequence(part.sequence());
  std::map<std::pair<int, std::string_view>, v1::TensorInfo*> seen;
  for (v1::TensorInfo& info : *whole.mutable_tensors()) {
    seen[{info.model_parallel_rank(), info.name()}] = &info;
  }
  for (const v1::TensorInfo& info : part.tensors()) {
    const auto known = seen.find({info.model_parallel_rank(), info.name()});
    if (known == seen.end()) {
      *whole.add_tensors() = info;
    } else {
      MergeTensor(info, *known->second);
    }
  }
}

}  // namespace offloadd
