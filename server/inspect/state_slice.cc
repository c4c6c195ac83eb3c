#include "server/inspect/state_slice.h"

#include <algorithm>

#include "kernels/state_codec.h"
#include "server/inspect/inspection.h"
#include "server/inspect/job_snapshot.h"

namespace offloadd {
namespace {

constexpr int64_t kMostSliceValues = 1 << 28;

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
                 std::pair<int64_t, int64_t> range, StateSchema schema,
                 const std::vector<int>& states, Cancelled cancelled,
                 std::deque<v1::ReadStateResponse>& pieces) {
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
      piece.set_state(schema[state].name);
      piece.set_offset(std::max(first, range.first));
      piece.mutable_values()->Resize(
          static_cast<int>(std::min(first + chunk.count, range.second) - piece.offset()), 0);
    }
  }
  return part.reader->Visit(chunks, cancelled, [&](const Chunk& chunk, const Page& page) {
    const int64_t first = layout.segments[chunk.segment].offset + chunk.offset;
    for (size_t i = 0; i < states.size(); ++i) {
      v1::ReadStateResponse& piece = pieces[first_piece.at(&chunk) + i];
      const UpdateRule& rule = part.reader->rule();
      DecodeState(rule, states[i],
                  rule.schema.Advance(page.planes, chunk.at + piece.offset() - first),
                  piece.values_size(), piece.mutable_values()->mutable_data());
    }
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
  int64_t end = 0;
  for (size_t s = 0; s < chunks.size(); ++s) {
    const StateSchema own = RuleOf(job.shards[s]->identity()).states;
    if (std::ranges::any_of(states, [&](int p) { return own.Find(schema[p].name) != p; })) {
      return Invalid("the ranks' optimizers differ");
    }
    ASSIGN_OR_RETURN(end, FindChunks(*job.layouts[s], request, chunks[s]));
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
  Budget& budget = registry.resources().budget;
  ASSIGN_OR_RETURN(slice.grant, budget.Admit(4 * values, "a copy of the slice",
                                             [&] { return OnAllShards(job, copy); }));
  for (auto& pieces : copies) std::ranges::move(pieces, std::back_inserter(slice.pieces));
  std::ranges::sort(slice.pieces, {}, [&](const v1::ReadStateResponse& piece) {
    return std::pair(schema.Find(piece.state()), piece.offset());
  });
  return slice;
}

}  // namespace offloadd
