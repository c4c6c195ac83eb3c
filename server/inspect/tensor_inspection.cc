#include "server/inspect/tensor_inspection.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "absl/synchronization/mutex.h"
#include "kernels/gradient.h"
#include "kernels/value_counts.h"
#include "proto/merge.h"
#include "proto/plane_figures.h"
#include "server/inspect/inspection.h"
#include "server/inspect/job_snapshot.h"
#include "server/shard/chunk_update.h"

namespace offloadd {
namespace {

constexpr int kMostPatterns = 16;
constexpr int64_t kMostHistogramTensors = 4096;

// For each shard, a flag for each tensor.
StatusOr<std::vector<std::vector<bool>>> Choose(const JobSnapshot& job,
                                                const v1::InspectJobRequest& request,
                                                v1::InspectJobResponse& response) {
  const bool all = request.tensor().empty() && request.patterns().empty();
  std::vector<std::vector<bool>> chosen;
  for (const auto& layout : job.layouts) chosen.emplace_back(layout->tensors.size(), all);
  const auto mark = [&](const std::string& word, bool as_pattern) {
    bool any = false;
    for (size_t s = 0; s < chosen.size(); ++s) {
      for (size_t t = 0; t < chosen[s].size(); ++t) {
        const std::string& name = job.layouts[s]->tensors[t].description->name();
        if (as_pattern ? fnmatch(word.c_str(), name.c_str(), 0) == 0 : word == name) {
          chosen[s][t] = any = true;
        }
      }
    }
    return any;
  };
  if (!request.tensor().empty() && !mark(request.tensor(), false))
    return NoSuchTensor(request.tensor());
  for (const std::string& pattern : request.patterns()) {
    if (!mark(pattern, false) && !mark(pattern, true)) response.add_unmatched_patterns(pattern);
  }
  if (!all && request.tensor().empty() &&
      response.unmatched_patterns_size() == request.patterns_size()) {
    return NoSuchTensor(request.patterns(0));
  }
  return chosen;
}

struct StateTally {
  double sum_squares = 0;
  int64_t non_finite = 0;
  std::unique_ptr<ExponentCounts> exponents;
};
using TensorTally = std::array<StateTally, kMaxPlanes>;

// `tallies` has an entry for each tensor that is wanted.
Status Tally(Reader& reader, const Layout& layout, std::map<int64_t, TensorTally>& tallies,
             Cancelled cancelled) {
  std::vector<int64_t> chunks;
  for (const Segment& segment : layout.segments) {
    if (!tallies.contains(segment.tensor)) continue;
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) chunks.push_back(c);
  }
  absl::Mutex adding;  // Guards the values of `tallies`.
  return reader.Visit(chunks, cancelled, [&](const Chunk& chunk, const Page& page) {
    for (int state = 0; state < reader.rule().states.size(); ++state) {
      StateTally& tally = tallies.at(layout.segments[chunk.segment].tensor)[state];
      double sum = 0;
      int64_t bad = 0;
      ExponentCounts counts = {};
      VisitDecoded(reader.rule(), state, page, chunk.at, chunk.count, false,
                   [&](std::span<float> values, int64_t /*offset*/) {
                     const double part =
                         SumSquares(values.data(), DType::kFloat32, std::ssize(values));
                     sum += part;
                     if (!std::isfinite(part))
                       bad += CountNonFinite(values.data(), DType::kFloat32, std::ssize(values));
                     if (tally.exponents) CountExponents(values.data(), std::ssize(values), counts);
                   });
      const absl::MutexLock lock(&adding);
      tally.sum_squares += sum;
      tally.non_finite += bad;
      for (size_t e = 0; tally.exponents && e < counts.size(); ++e)
        (*tally.exponents)[e] += counts[e];
    }
  });
}

void Report(const TensorTally& tally, StateSchema schema, v1::TensorInfo& info) {
  for (int state = 0; state < schema.size(); ++state) {
    SetFigures(info, schema[state].name,
               {std::sqrt(tally[state].sum_squares), tally[state].non_finite});
    if (!tally[state].exponents) continue;
    const ExponentCounts& counts = *tally[state].exponents;
    v1::Histogram& histogram = *info.add_histograms();
    histogram.set_state(schema[state].name);
    histogram.set_zeros(counts[0]);
    int first = 1, end = static_cast<int>(counts.size()) - 1;
    while (first < end && counts[first] == 0) ++first;
    while (first < end && counts[end - 1] == 0) --end;
    if (first < end) histogram.set_first_exponent(first - kExponentBias);
    histogram.mutable_counts()->Add(counts.begin() + first, counts.begin() + end);
  }
}

v1::InspectJobResponse AnswerOf(Shard& shard, const Snapshot& part, const Layout& layout,
                                const std::vector<bool>& chosen,
                                const std::map<int64_t, TensorTally>& tallies) {
  v1::InspectJobResponse answer;
  *answer.mutable_job() = JobOf(shard, part.summary, 0);
  answer.set_step(part.summary.steps);
  answer.set_sequence(part.summary.sequence);
  for (const wire::Group& group : part.summary.settings->groups()) {
    v1::GroupSettings& out = *answer.mutable_job()->add_groups();
    out.set_lr(group.lr());
    out.set_beta1(group.beta1());
    out.set_beta2(group.beta2());
    out.set_eps(group.eps());
    out.set_weight_decay(group.weight_decay());
    out.set_decoupled_weight_decay(group.decoupled());
    out.set_maximize(group.maximize());
  }
  std::vector<int64_t> elements(chosen.size());
  for (const Segment& segment : layout.segments) elements[segment.tensor] += segment.count;
  for (int64_t t = 0; t < std::ssize(chosen); ++t) {
    if (!chosen[t]) continue;
    const wire::Tensor& tensor = *layout.tensors[t].description;
    const TensorStatistics& statistics = part.reader->tensors()[t];
    v1::TensorInfo& info = *answer.add_tensors();
    info.set_name(tensor.name());
    *info.mutable_shape() = tensor.shape();
    info.set_dtype(NameOf(static_cast<DType>(tensor.dtype())));
    info.set_group(tensor.group());
    info.set_model_parallel_rank(shard.identity().model_parallel_rank());
    info.set_steps(statistics.steps);
    info.set_elements_here(elements[t]);
    if (part.has_statistics) {
      info.set_gradient_norm(std::sqrt(statistics.gradient_squares));
      info.set_update_norm(std::sqrt(statistics.update_squares));
      info.set_non_finite_gradients(statistics.non_finite_gradients);
    }
    if (tallies.contains(t)) Report(tallies.at(t), RuleOf(shard.identity()).states, info);
  }
  return answer;
}

}  // namespace

Status InspectJob(const Registry& registry, const Caller& caller,
                  const v1::InspectJobRequest& request, Cancelled cancelled,
                  v1::InspectJobResponse& response) {
  if (request.patterns_size() > kMostPatterns ||
      std::ranges::any_of(request.patterns(),
                          [](auto& p) { return std::ssize(p) > kMaxNameBytes; })) {
    return Invalid("a request takes ", kMostPatterns, " patterns of up to ", kMaxNameBytes,
                   " bytes");
  }
  ASSIGN_OR_RETURN(Registry::Shards shards, ShardsOf(registry, caller, request.id()));
  ASSIGN_OR_RETURN(const JobSnapshot job, SnapJob(std::move(shards)));
  // The two older forms of the request also answer for a job that is not whole.
  if (!request.patterns().empty() || request.histograms()) RETURN_IF_ERROR(job.whole);
  ASSIGN_OR_RETURN(const auto chosen, Choose(job, request, response));
  const bool reads =
      !request.tensor().empty() || !request.patterns().empty() || request.histograms();
  std::vector<std::map<int64_t, TensorTally>> tallies(job.parts.size());
  for (size_t s = 0; s < job.parts.size(); ++s) {
    if (request.histograms() && std::ranges::count(chosen[s], true) > kMostHistogramTensors) {
      return Invalid("histograms are for up to ", kMostHistogramTensors,
                     " tensors: give a pattern");
    }
    for (int64_t t = 0; reads && t < std::ssize(chosen[s]); ++t) {
      for (int state = 0; chosen[s][t] && state < job.parts[s].reader->rule().states.size();
           ++state) {
        tallies[s][t][state].exponents =
            request.histograms() ? std::make_unique<ExponentCounts>() : nullptr;
      }
    }
  }
  RETURN_IF_ERROR(OnAllShards(job, [&](size_t s) {
    return Tally(*job.parts[s].reader, *job.layouts[s], tallies[s], cancelled);
  }));
  for (size_t s = 0; s < job.parts.size(); ++s) {
    MergeInspection(AnswerOf(*job.shards[s], job.parts[s], *job.layouts[s], chosen[s], tallies[s]),
                    response);
  }
  return {};
}

}  // namespace offloadd
