#include "server/shard/chunk_update.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/gradient.h"
#include "kernels/state_codec.h"

namespace offloadd {
namespace {

// Tells the kernel where the chunk's elements lie, if it rounds them at random.
void SetPlaces(const UpdateRule& rule, const Layout& layout, const Chunk& chunk,
               UpdateArrays& arrays) {
  const Segment& segment = layout.segments[chunk.segment];
  arrays.place = segment.offset + chunk.offset;
  if (rule.format == StateFormat::kFloat32 || segment.description->ranges().empty()) return;
  thread_local std::vector<PlaceRun> runs;
  runs.clear();
  const auto note = [first = arrays.place](int64_t done, int64_t place, int64_t count) {
    runs.push_back({first + done + count, place - (first + done)});
  };
  layout.SelectionOf(segment).ForEachRun(arrays.place, chunk.count, note);
  runs.back().end = INT64_MAX;
  arrays.runs = runs;
}

}  // namespace

UpdateSettings SettingsFor(const UpdateRule& rule, const wire::Prepare& settings, double scale,
                           const Tensor& tensor, int64_t steps) {
  const wire::Group& group = settings.groups(tensor.description->group());
  const auto& shape = tensor.description->shape();
  return {
      .algorithm = rule.algorithm,
      .lr = group.lr(),
      .beta1 = group.beta1(),
      .beta2 = group.beta2(),
      .eps = group.eps(),
      .weight_decay = group.weight_decay(),
      .decoupled = group.decoupled(),
      .gradient_scale = group.maximize() ? -scale : scale,
      .step = steps,
      .bias_correction = !group.no_bias_correction(),
      .nesterov = group.nesterov(),
      .dampening = group.dampening(),
      .lr_decay = group.lr_decay(),
      .initial_sum = group.initial_sum(),
      .format = rule.format,
      .averaged = rule.averaged,
      .average_decay = settings.average_decay(),
      .tensor_elements = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()),
  };
}

UpdateSettings SettingsFor(const UpdateRule& rule, const CommittedStep& step,
                           const Tensor& tensor) {
  return SettingsFor(rule, *step.settings, step.commit.scale(), tensor, step.StepsOf(tensor));
}

UpdateArrays ArraysOf(const UpdateRule& rule, const Layout& layout, const Chunk& chunk,
                      const Pages& pages) {
  const Segment& segment = layout.segments[chunk.segment];
  UpdateArrays arrays = {
      .planes = rule.schema.Advance(pages.state.planes, chunk.at),
      .accumulator = pages.sums.plane(0) == nullptr ? nullptr : pages.sums.plane(0) + chunk.at,
      .slot = SlotOf(segment, chunk),
      .slot_dtype = segment.dtype,
      .count = chunk.count};
  SetPlaces(rule, layout, chunk, arrays);
  return arrays;
}

double UpdateChunk(const UpdateRule& rule, const CommittedStep& step, const Layout& layout,
                   int64_t index, UpdateArrays arrays, bool in_place) {
  const Chunk& chunk = layout.chunks[index];
  const int64_t tensor = layout.segments[chunk.segment].tensor;
  const UpdateSettings settings = SettingsFor(rule, step, layout.tensors[tensor]);
  UndoRecord unused;
  unused.tiles_begun = 0;
  UndoRecord& undo =
      in_place ? layout.blocks[chunk.block].record->Begin(index, step.commit.sequence()) : unused;
  if (!step.Updates(tensor)) {
    AdvanceAverage(settings, arrays, undo);
    return 0;
  }
  arrays.writes_weights &= in_place;
  return ApplyUpdate(settings, arrays, undo);
}

void CopyWeightsToSlot(const UpdateRule& rule, const Layout& layout, const Chunk& chunk,
                       const Page& state, bool average) {
  const Segment& segment = layout.segments[chunk.segment];
  VisitDecoded(rule, average ? rule.states.size() - 1 : 0, state, chunk.at, chunk.count, false,
               [&](std::span<float> master, int64_t offset) {
                 NarrowAll(master.data(), std::ssize(master),
                           SlotOf(segment, chunk) + offset * SizeOf(segment.dtype), segment.dtype);
               });
}

void VisitDecoded(const UpdateRule& rule, int state, const Page& page, int64_t at, int64_t count,
                  bool changes, absl::FunctionRef<void(std::span<float>, int64_t)> visit) {
  if (const int plane = PlanesOfState(rule, state).first;
      rule.schema[plane].encoding == kFloat32Encoding) {
    return visit({page.plane(plane) + at, static_cast<size_t>(count)}, 0);
  }
  constexpr int64_t kStride = 4096;
  float values[kStride];
  for (int64_t done = 0; done < count; done += kStride) {
    const int64_t length = std::min(kStride, count - done);
    const PlanePointers planes = rule.schema.Advance(page.planes, at + done);
    DecodeState(rule, state, planes, length, values);
    visit({values, static_cast<size_t>(length)}, done);
    if (changes) EncodeState(rule, state, values, length, planes);
  }
}

}  // namespace offloadd
