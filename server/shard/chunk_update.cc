#include "server/shard/chunk_update.h"

#include <algorithm>
#include <cstring>

#include "kernels/gradient.h"
#include "kernels/update.h"

namespace offloadd {
namespace {

UpdateSettings SettingsFor(const UpdateRule& rule, const CommittedStep& step,
                           const Tensor& tensor) {
  const wire::Group& group = step.settings->groups(tensor.description->group());
  return {
      .algorithm = rule.algorithm,
      .lr = group.lr(),
      .beta1 = group.beta1(),
      .beta2 = group.beta2(),
      .eps = group.eps(),
      .weight_decay = group.weight_decay(),
      .decoupled = group.decoupled(),
      .gradient_scale = group.maximize() ? -step.commit.scale() : step.commit.scale(),
      .step = step.StepsOf(tensor),
      .bias_correction = !group.no_bias_correction(),
      .nesterov = group.nesterov(),
      .dampening = group.dampening(),
      .lr_decay = group.lr_decay(),
      .initial_sum = group.initial_sum(),
  };
}

// The kernel writes weights over its gradient, so it gets a scratch copy of the slot.
double UpdateSparingSlot(StateSchema schema, const UpdateSettings& settings,
                         const UpdateArrays& whole) {
  constexpr int64_t kStride = 4096;
  alignas(64) char scratch[kStride * sizeof(float)];
  double moved = 0;
  for (int64_t at = 0; at < whole.count; at += kStride) {
    UpdateArrays part = whole.Part(schema, at, std::min(kStride, whole.count - at));
    part.slot = memcpy(scratch, part.slot, part.count * SizeOf(part.slot_dtype));
    UndoRecord undo;
    undo.tiles_begun = 0;
    moved += ApplyUpdate(settings, part, undo);
  }
  return moved;
}

}  // namespace

double UpdateChunk(const UpdateRule& rule, const CommittedStep& step, const Layout& layout,
                   int64_t index, const Pages& pages) {
  const Chunk& chunk = layout.chunks[index];
  const Segment& segment = layout.segments[chunk.segment];
  const UpdateSettings settings = SettingsFor(rule, step, layout.tensors[segment.tensor]);
  const bool summed = segment.record->state() == SlotState::kSummed;
  const UpdateArrays arrays = {rule.schema.Advance(pages.state.planes, chunk.at),
                               summed ? pages.sums.plane(0) + chunk.at : nullptr,
                               SlotOf(segment, chunk), segment.dtype, chunk.count};
  if (!pages.state.in_place) return UpdateSparingSlot(rule.schema, settings, arrays);
  BlockRecord& block = *layout.blocks[chunk.block].record;
  return ApplyUpdate(settings, arrays, block.Begin(index, step.commit.sequence()));
}

void CopyWeightsToSlot(const Layout& layout, const Chunk& chunk, const Page& state) {
  const Segment& segment = layout.segments[chunk.segment];
  NarrowAll(state.plane(0) + chunk.at, chunk.count, SlotOf(segment, chunk), segment.dtype);
}

}  // namespace offloadd
