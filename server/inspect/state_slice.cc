#include "server/inspect/state_slice.h"

#include <algorithm>

#include "kernels/state_codec.h"
#include "server/inspect/inspection.h"
#include "server/inspect/job_snapshot.h"

namespace offloadd {
namespace {

constexpr int64_t kMostSliceValues = 1 << 28;
constexpr int64_t kPieceBytes = 192;  // Of a message, without its values.

// The indices of the planes that the request names, ascending.
StatusOr<std::vector<int>> PlanesNamed(const v1::ReadStateRequest& request, StateSchema schema) {
  std::vector<int> found;
  std::string names;
  for (int plane = 0; plane < schema.size(); ++plane) {
    const char* name = schema[plane].name;
    if (request.states().empty() || std::ranges::count(request.states(), name) > 0) {
      found.push_back(plane);
    }
    absl::StrAppend(&names, plane == 0 ? "" : plane + 1 < schema.size() ? ", " : " and ", name);
  }
  if (request.states().empty() || std::ssize(found) == request.states_size()) return found;
  return Invalid("a state is unknown, or named twice. This job has ", names);
}

// Consecutive elements of the slice that lie in one chunk.
struct SliceRun {
  int64_t at;  // In the chunk's block.
  int64_t place, count;
};

void ForEachSliceRun(const Layout& layout, const Chunk& chunk, std::pair<int64_t, int64_t> range,
                     absl::FunctionRef<void(const SliceRun&)> visit) {
  const Segment& segment = layout.segments[chunk.segment];
  const Selection selection = layout.SelectionOf(segment);
  const int64_t own = segment.offset + chunk.offset;
  const int64_t first = std::max(own, selection.CountBefore(range.first));
  const int64_t end = std::min(own + chunk.count, selection.CountBefore(range.second));
  selection.ForEachRun(first, end - first, [&](int64_t done, int64_t place, int64_t count) {
    visit({chunk.at + first + done - own, place, count});
  });
}

// Finds the chunks of a shard that overlap the slice, and counts their runs. Returns its end.
StatusOr<int64_t> FindChunks(const Layout& layout, const v1::ReadStateRequest& request,
                             std::vector<int64_t>& chunks, int64_t& runs) {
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
      const int64_t before = runs;
      ForEachSliceRun(layout, layout.chunks[c], {request.offset(), end}, [&](auto&) { ++runs; });
      if (runs > before) chunks.push_back(c);
    }
  }
  return end;
}

Status CopySlice(const Snapshot& part, const Layout& layout, std::span<const int64_t> chunks,
                 std::pair<int64_t, int64_t> range, StateSchema schema,
                 const std::vector<int>& states, Cancelled cancelled,
                 std::deque<v1::ReadStateResponse>& pieces) {
  // Allocated here, since a worker has no way to refuse.
  std::map<const Chunk*, size_t> first_piece;
  for (const int64_t c : chunks) {
    first_piece[&layout.chunks[c]] = pieces.size();
    ForEachSliceRun(layout, layout.chunks[c], range, [&](const SliceRun& run) {
      for (const int state : states) {
        v1::ReadStateResponse& piece = pieces.emplace_back();
        piece.set_step(part.summary.steps);
        piece.set_sequence(part.summary.sequence);
        piece.set_state(schema[state].name);
        piece.set_offset(run.place);
        piece.mutable_values()->Resize(static_cast<int>(run.count), 0);
      }
    });
  }
  const UpdateRule& rule = part.reader->rule();
  return part.reader->Visit(chunks, cancelled, [&](const Chunk& chunk, const Page& page) {
    size_t next = first_piece.at(&chunk);
    ForEachSliceRun(layout, chunk, range, [&](const SliceRun& run) {
      for (const int state : states) {
        DecodeState(rule, state, rule.schema.Advance(page.planes, run.at), run.count,
                    pieces[next++].mutable_values()->mutable_data());
      }
    });
  });
}

}  // namespace

StatusOr<StateSlice> ReadState(const Registry& registry, const Caller& caller,
                               const v1::ReadStateRequest& request, Cancelled cancelled) {
  ASSIGN_OR_RETURN(Registry::Shards shards, ShardsOf(registry, caller, request.id()));
  if (!std::ranges::all_of(
          shards, [&](auto& s) { return caller.MayReadValues(s->attachment().owner()); })) {
    return absl::PermissionDeniedError("reading another user's values needs a token");
  }
  std::erase_if(shards, [&](const auto& shard) {
    return shard->identity().model_parallel_rank() != request.model_parallel_rank();
  });
  if (shards.empty()) {
    return Error(absl::StatusCode::kNotFound, "model-parallel rank ", request.model_parallel_rank(),
                 " of the job is not on this daemon");
  }
  const StateSchema schema = RuleOf(shards[0]->identity()).states;
  ASSIGN_OR_RETURN(const auto states, PlanesNamed(request, schema));
  ASSIGN_OR_RETURN(const JobSnapshot job, SnapJob(std::move(shards)));
  RETURN_IF_ERROR(job.whole);
  std::vector<std::vector<int64_t>> chunks(job.parts.size());
  int64_t end = 0, runs = 0;
  for (size_t s = 0; s < chunks.size(); ++s) {
    const StateSchema own = RuleOf(job.shards[s]->identity()).states;
    if (std::ranges::any_of(states, [&](int p) { return own.Find(schema[p].name) != p; })) {
      return Invalid("the ranks' optimizers differ");
    }
    ASSIGN_OR_RETURN(end, FindChunks(*job.layouts[s], request, chunks[s], runs));
  }
  const int64_t values = (end - request.offset()) * std::ssize(states);
  if (values > kMostSliceValues)
    return Invalid("a read takes up to ", kMostSliceValues, " values: ask for a part");
  StateSlice slice;
  std::vector<decltype(slice.pieces)> copies(chunks.size());
  const auto copy = [&](size_t s) {
    return CopySlice(job.parts[s], *job.layouts[s], chunks[s], {request.offset(), end}, schema,
                     states, cancelled, copies[s]);
  };
  const int64_t bytes = 4 * values + kPieceBytes * runs * std::ssize(states);
  Budget& budget = registry.resources().budget;
  ASSIGN_OR_RETURN(slice.grant, budget.Admit(bytes, "a copy of the slice",
                                             [&] { return OnAllShards(job, copy); }));
  for (auto& pieces : copies) std::ranges::move(pieces, std::back_inserter(slice.pieces));
  std::ranges::sort(slice.pieces, {}, [&](const v1::ReadStateResponse& piece) {
    return std::pair(schema.Find(piece.state()), piece.offset());
  });
  return slice;
}

}  // namespace offloadd
