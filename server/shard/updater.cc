#include "server/shard/updater.h"

#include <algorithm>
#include <utility>

#include "server/shard/chunk_update.h"

namespace offloadd {

Updater::~Updater() {
  if (work_) work_->AwaitAll().IgnoreError();
}

// Without a gradient, a chunk is due only for the sake of its average.
bool Updater::IsDue(const Chunk& chunk) const {
  const CommittedStep& step = log_.committed();
  const bool has_work = root_.rule().averaged
                            ? !step.commit.skip()
                            : step.Updates(extents_.layout().segments[chunk.segment].tensor);
  return has_work && chunk.record->updated != step.commit.sequence() && !lagging_.Lags(chunk);
}

void Updater::UpdateBlock(const Block& block, const Pages& pages) {
  const Layout& layout = extents_.layout();
  const CommittedStep& step = log_.committed();
  for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
    const Chunk& chunk = layout.chunks[c];
    if (!IsDue(chunk)) continue;
    const Segment& segment = layout.segments[chunk.segment];
    UpdateArrays arrays = ArraysOf(root_.rule(), layout, chunk, pages);
    if (forecaster_.Holds(c)) {
      forecaster_.Complete(c, arrays);
      continue;
    }
    if (segment.record->state() != SlotState::kSummed) arrays.accumulator = nullptr;
    if (lagging_.IsMoved(chunk, step.commit.sequence())) arrays.spare = SpareSlotOf(segment, chunk);
    squared_changes_[c] = UpdateChunk(root_.rule(), step, layout, c, arrays, pages.state.in_place);
    // At once, since the block's next chunk takes over the undo record.
    if (pages.state.in_place) Publish(chunk.record->updated, step.commit.sequence());
  }
}

void Updater::Start() {
  using Use = BlockLoop::Use;
  const Layout& layout = extents_.layout();
  const CommittedStep& step = log_.committed();
  BlockLoop loop = {.stamp = step.commit.sequence()};
  blocks_.clear();
  squared_changes_.assign(layout.chunks.size(), 0);
  lagging_.BeginStep();
  const int64_t forecast = forecaster_.Judge();
  int64_t updated = 0;
  for (const Chunk& chunk : layout.chunks) {
    if (step.Updates(layout.segments[chunk.segment].tensor)) updated += chunk.count;
    if (!IsDue(chunk) || loop.EndsWith(chunk.block)) continue;
    blocks_.push_back(chunk.block);
    loop.items.push_back(
        {chunk.block, Use::kChange, extents_.has_sums() ? Use::kRead : Use::kNone});
  }
  early_ = forecast == 0 ? 0 : static_cast<double>(forecast) / static_cast<double>(updated);
  loop.body = [this](int64_t /*item*/, const Block& block, const Pages& pages) {
    UpdateBlock(block, pages);
  };
  // A copy's weights may take the gradient's place only now. A kill before the store has kept the
  // copy needs the gradient again, and one after it finds the stamp and repeats only this part.
  loop.after_keep = [this, &layout, &step](int64_t /*item*/, const Block& block,
                                           const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout.chunks[c];
      if (!IsDue(chunk)) continue;
      if (step.Updates(layout.segments[chunk.segment].tensor))
        CopyWeightsToSlot(root_.rule(), layout, chunk, pages.state);
      Publish(chunk.record->updated, step.commit.sequence());
    }
  };
  work_ = leases_.StartChange(layout, std::move(loop));
}

StatusOr<bool> Updater::Await(const wire::Await& await, wire::Reply& reply) const {
  if (log_.sequence() == 0) return OutOfOrder("no step was committed");
  const Layout& layout = extents_.layout();
  reply.set_segments_ready(std::ssize(layout.segments));
  if (!work_) return true;  // An earlier daemon finished it.
  const auto first_segment = [&](int64_t block) {
    return layout.chunks[layout.blocks[block].first_chunk].segment;
  };
  const auto needed = std::ranges::partition_point(
      blocks_, [&](int64_t block) { return first_segment(block) < await.end(); });
  ASSIGN_OR_RETURN(const int64_t done, work_->Await(needed - blocks_.begin()));
  if (done < work_->count()) {
    reply.set_segments_ready(first_segment(blocks_[done]));
    return false;
  }
  reply.set_update_seconds(work_->seconds());
  return true;
}

Status Updater::Finish() {
  if (finished()) return {};
  RETURN_IF_ERROR(work_->AwaitAll());
  // A kill between the last two leaves a step with no chunk due, which the next daemon finishes
  // again. In the other order it would leave weights in slots that are recorded as holding
  // gradients.
  forecaster_.DropAll();
  gradients_.ReleaseSlots();
  Publish(root_.record().finished, log_.sequence());
  return {};
}

}  // namespace offloadd
