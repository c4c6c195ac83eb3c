#include "server/tensor_inspection.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <thread>

#include "kernels/census.h"
#include "kernels/gradient.h"
#include "proto/merge.h"

namespace offloadd {
namespace {

constexpr int kMostPatterns = 16;
constexpr int64_t kMostHistogramTensors = 4096;
constexpr int64_t kMostSliceValues = 1 << 28;
constexpr const char* kStateNames[] = {"master", "exp_avg", "exp_avg_sq"};

// All of a job's shards here, at one step.
struct JobSnapshot {
  Registry::Shards shards;
  std::unique_lock<std::timed_mutex> turn;
  std::vector<Snapshot> parts;
  std::vector<std::shared_ptr<const Layout>> layouts;
  Status whole;
};

// Ranks commit a moment apart. All leases are given up between tries, so that training goes on.
StatusOr<JobSnapshot> SnapJob(Registry::Shards shards) {
  constexpr Seconds kTurnPatience(20), kRanksPatience(2);
  JobSnapshot job = {std::move(shards)};
  job.turn = std::unique_lock(job.shards[0]->inspection_turn(),
                              std::chrono::system_clock::now() + kTurnPatience);
  if (!job.turn) return absl::ResourceExhaustedError("others are inspecting the job: try again");
  for (Seconds waited(0), pause(0.002);; waited += pause) {
    job.whole = Status();
    for (const auto& shard : job.shards) {
      ASSIGN_OR_RETURN(Snapshot part, shard->Snap());
      if (!part.damage.empty()) job.whole = absl::AbortedError(part.damage + ": try again");
      job.parts.push_back(std::move(part));
      if (job.parts.back().summary.sequence != job.parts[0].summary.sequence) {
        job.whole = absl::AbortedError("the job's ranks are at different steps: resume it");
      }
    }
    if (job.whole.ok() || waited > kRanksPatience) break;
    job.parts.clear();
    std::this_thread::sleep_for(pause);
  }
  for (const Snapshot& part : job.parts) {
    ASSIGN_OR_RETURN(job.layouts.emplace_back(), part.reader->layout());
  }
  return job;
}

// At once, since each shard's next update waits for its own read.
Status OnAllShards(const JobSnapshot& job, absl::FunctionRef<Status(size_t shard)> read) {
  std::vector<std::future<Status>> others;
  for (size_t s = 1; s < job.parts.size(); ++s) others.push_back(std::async(read, s));
  Status status = read(0);
  for (auto& other : others) status.Update(other.get());
  return status;
}

Status NoSuchTensor(const std::string& name) {
  return Error(absl::StatusCode::kNotFound, "the job has no tensor ", Quoted(name.substr(0, 200)),
               ": inspect it with none named, to list them");
}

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
using TensorTally = std::array<StateTally, 3>;

// `tallies` has an entry for each tensor that is wanted.
Status Tally(Reader& reader, const Layout& layout, std::map<int64_t, TensorTally>& tallies,
             Cancelled cancelled) {
  std::vector<int64_t> chunks;
  for (const Segment& segment : layout.segments) {
    if (!tallies.contains(segment.tensor)) continue;
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) chunks.push_back(c);
  }
  std::mutex adding;
  return reader.Visit(chunks, cancelled, [&](const Chunk& chunk, const Page& page) {
    for (int state = 0; state < reader.states(); ++state) {
      StateTally& tally = tallies.at(layout.segments[chunk.segment].tensor)[state];
      const float* values = page.plane(state) + chunk.at;
      const double sum = SumSquares(values, DType::kFloat32, chunk.count);
      const int64_t bad =
          std::isfinite(sum) ? 0 : CountNonFinite(values, DType::kFloat32, chunk.count);
      ExponentCounts counts = {};
      if (tally.exponents) CountExponents(values, chunk.count, counts);
      const std::lock_guard lock(adding);
      tally.sum_squares += sum;
      tally.non_finite += bad;
      for (size_t e = 0; tally.exponents && e < counts.size(); ++e)
        (*tally.exponents)[e] += counts[e];
    }
  });
}

void Report(const TensorTally& tally, v1::TensorInfo& info) {
  info.mutable_norms()->set_master(std::sqrt(tally[0].sum_squares));
  info.mutable_norms()->set_exp_avg(std::sqrt(tally[1].sum_squares));
  info.mutable_norms()->set_exp_avg_sq(std::sqrt(tally[2].sum_squares));
  info.mutable_non_finite()->set_master(tally[0].non_finite);
  info.mutable_non_finite()->set_exp_avg(tally[1].non_finite);
  info.mutable_non_finite()->set_exp_avg_sq(tally[2].non_finite);
  for (size_t state = 0; state < tally.size() && tally[state].exponents; ++state) {
    const ExponentCounts& counts = *tally[state].exponents;
    v1::Histogram& histogram = *info.add_histograms();
    histogram.set_state(kStateNames[state]);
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
    const TensorFigures& figures = part.reader->tensors()[t];
    v1::TensorInfo& info = *answer.add_tensors();
    info.set_name(tensor.name());
    *info.mutable_shape() = tensor.shape();
    info.set_dtype(NameOf(static_cast<DType>(tensor.dtype())));
    info.set_group(tensor.group());
    info.set_model_parallel_rank(shard.identity().model_parallel_rank());
    info.set_steps(figures.steps);
    info.set_elements_here(elements[t]);
    if (part.has_figures) {
      info.set_gradient_norm(std::sqrt(figures.gradient_squares));
      info.set_update_norm(std::sqrt(figures.update_squares));
      info.set_non_finite_gradients(figures.non_finite_gradients);
    }
    if (tallies.contains(t)) Report(tallies.at(t), info);
  }
  return answer;
}

StatusOr<std::vector<int>> StatesNamed(const v1::ReadStateRequest& request, int states) {
  std::vector<int> found;
  for (int state = 0; state < states; ++state) {
    if (request.states().empty() || std::ranges::count(request.states(), kStateNames[state]) > 0) {
      found.push_back(state);
    }
  }
  if (request.states().empty() || std::ssize(found) == request.states_size()) return found;
  return Invalid("a state is unknown, or named twice. This job has master, exp_avg",
                 states > 2 ? " and exp_avg_sq" : "");
}

// The chunks of a shard that overlap the slice, and the slice's end.
StatusOr<int64_t> FindChunks(const Layout& layout, const v1::ReadStateRequest& request,
                             std::vector<int64_t>& chunks) {
  const auto tensor = std::ranges::find(
      layout.tensors, request.tensor(),
      [](const Tensor& t) -> auto& { return t.description->name(); });
  if (tensor == layout.tensors.end()) return NoSuchTensor(request.tensor());
  ASSIGN_OR_RETURN(const int64_t size, CheckTensor(*tensor->description));
  if (request.offset() < 0 || request.offset() > size || request.count() < 0 ||
      request.count() > size - request.offset()) {
    return Invalid("the slice lies outside the ", size, " elements of ", Quoted(request.tensor()));
  }
  const int64_t end = request.count() == 0 ? size : request.offset() + request.count();
  for (const Segment& segment : layout.segments) {
    if (segment.tensor != tensor - layout.tensors.begin()) continue;
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
      const int64_t first = segment.offset + layout.chunks[c].offset;
      if (first < end && first + layout.chunks[c].count > request.offset()) chunks.push_back(c);
    }
  }
  return end;
}

Status CopySlice(const Snapshot& part, const Layout& layout, std::span<const int64_t> chunks,
                 std::pair<int64_t, int64_t> range, const std::vector<int>& states,
                 Cancelled cancelled, std::deque<v1::ReadStateResponse>& pieces) {
  // Allocated here, since a worker has no way to refuse.
  std::map<const Chunk*, size_t> first_piece;
  for (const int64_t c : chunks) {
    const Chunk& chunk = layout.chunks[c];
    const int64_t first = layout.segments[chunk.segment].offset + chunk.offset;
    first_piece[&chunk] = pieces.size();
    for (const int state : states) {
      v1::ReadStateResponse& piece = pieces.emplace_back();
      piece.set_step(part.summary.steps);
      piece.set_sequence(part.summary.sequence);
      piece.set_state(kStateNames[state]);
      piece.set_offset(std::max(first, range.first));
      piece.mutable_values()->Resize(
          static_cast<int>(std::min(first + chunk.count, range.second) - piece.offset()), 0);
    }
  }
  return part.reader->Visit(chunks, cancelled, [&](const Chunk& chunk, const Page& page) {
    const int64_t first = layout.segments[chunk.segment].offset + chunk.offset;
    for (size_t i = 0; i < states.size(); ++i) {
      v1::ReadStateResponse& piece = pieces[first_piece.at(&chunk) + i];
      std::copy_n(page.plane(states[i]) + chunk.at + piece.offset() - first, piece.values_size(),
                  piece.mutable_values()->begin());
    }
  });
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
      for (int state = 0; chosen[s][t] && state < job.parts[s].reader->states(); ++state) {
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

StatusOr<StateSlice> ReadState(const Registry& registry, const Caller& caller,
                               const v1::ReadStateRequest& request, Cancelled cancelled) {
  ASSIGN_OR_RETURN(Registry::Shards shards, ShardsOf(registry, caller, request.id()));
  if (!std::ranges::all_of(shards,
                           [&](auto& s) { return caller.MayReadValues(s->tenancy().owner()); })) {
    return absl::PermissionDeniedError("reading another user's values needs a token");
  }
  std::erase_if(shards, [&](const auto& shard) {
    return shard->identity().model_parallel_rank() != request.model_parallel_rank();
  });
  if (shards.empty()) {
    return Error(absl::StatusCode::kNotFound, "model-parallel rank ", request.model_parallel_rank(),
                 " of the job is not on this daemon");
  }
  ASSIGN_OR_RETURN(const auto states,
                   StatesNamed(request, StatesOf(shards[0]->identity().algorithm())));
  ASSIGN_OR_RETURN(const JobSnapshot job, SnapJob(std::move(shards)));
  RETURN_IF_ERROR(job.whole);
  std::vector<std::vector<int64_t>> chunks(job.parts.size());
  int64_t end = 0;
  for (size_t s = 0; s < chunks.size(); ++s) {
    if (job.parts[s].reader->states() <= states.back())
      return Invalid("the ranks' optimizers differ");
    ASSIGN_OR_RETURN(end, FindChunks(*job.layouts[s], request, chunks[s]));
  }
  const int64_t values = (end - request.offset()) * std::ssize(states);
  if (values > kMostSliceValues)
    return Invalid("a read takes up to ", kMostSliceValues, " values: ask for a part");
  StateSlice slice;
  std::vector<decltype(slice.pieces)> copies(chunks.size());
  const auto copy = [&](size_t s) {
    return CopySlice(job.parts[s], *job.layouts[s], chunks[s], {request.offset(), end}, states,
                     cancelled, copies[s]);
  };
  Budget& budget = registry.resources().budget;
  ASSIGN_OR_RETURN(slice.grant, budget.Admit(4 * values, "a copy of the slice",
                                             [&] { return OnAllShards(job, copy); }));
  for (auto& pieces : copies) std::ranges::move(pieces, std::back_inserter(slice.pieces));
  std::ranges::sort(slice.pieces, {}, [](const v1::ReadStateResponse& piece) {
    return std::pair(std::ranges::find(kStateNames, piece.state()), piece.offset());
  });
  return slice;
}

}  // namespace offloadd
