#include "server/shard/lagging_state.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "server/shard/chunk_update.h"

namespace offloadd {
namespace {

// A store in RAM answers at once.
Page PageInRam(Store& store, int64_t block) {
  Page page;
  store.Load(block, true, [&page](StatusOr<Page> loaded) { page = *std::move(loaded); });
  return page;
}

}  // namespace

StageRecord* LaggingState::StageOf(const Chunk& chunk) const {
  const Extent& extent = *extents_.layout().blocks[chunk.block].extent;
  return extent.spare() == nullptr ? nullptr : &extent.spare()->StageOf(extent.IndexOf(chunk));
}

bool LaggingState::Lags(const Chunk& chunk) const {
  const StageRecord* stage = StageOf(chunk);
  return stage != nullptr && stage->Is(log_.sequence(), StageRecord::kReleased) &&
         chunk.record->updated != log_.sequence();
}

bool LaggingState::Lags(const Block& block) const {
  const auto chunks = extents_.layout().chunks.begin();
  return block.extent->spare() != nullptr &&
         std::any_of(chunks + block.first_chunk, chunks + block.end_chunk,
                     [&](const Chunk& chunk) { return Lags(chunk); });
}

bool LaggingState::IsMoved(const Chunk& chunk, int64_t sequence) const {
  const StageRecord* stage = StageOf(chunk);
  return stage != nullptr && stage->Is(sequence, StageRecord::kMoved);
}

void LaggingState::MarkReleased(const Chunk& chunk) const {
  StageOf(chunk)->Set(log_.sequence(), StageRecord::kReleased);
}

UpdateArrays LaggingState::ArraysWithSpare(const Chunk& chunk) const {
  const Layout& layout = extents_.layout();
  const Block& block = layout.blocks[chunk.block];
  Pages pages = {PageInRam(block.extent->state(), block.index)};
  if (extents_.has_sums()) pages.sums = PageInRam(block.extent->sums(), block.index);
  UpdateArrays arrays = ArraysOf(root_.rule(), layout, chunk, pages);
  if (!extents_.has_sums()) arrays.spare = SpareSlotOf(layout.segments[chunk.segment], chunk);
  return arrays;
}

void LaggingState::CatchUpChunk(int64_t index) {
  const Layout& layout = extents_.layout();
  const Chunk& chunk = layout.chunks[index];
  if (!Lags(chunk)) return;
  UpdateArrays arrays = ArraysWithSpare(chunk);
  arrays.writes_weights = false;  // The slot may hold the next gradient by now.
  squared_changes_[index] =
      UpdateChunk(root_.rule(), log_.committed(), layout, index, arrays, true);
  Publish(chunk.record->updated, log_.sequence());
}

void LaggingState::CatchUp(const Block& block) {
  if (block.extent->spare() == nullptr) return;
  for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) CatchUpChunk(c);
}

void LaggingState::CatchUpAll() {
  const Layout& layout = extents_.layout();
  std::vector<const Block*> blocks;
  for (const Block& block : layout.blocks) {
    if (Lags(block)) blocks.push_back(&block);
  }
  const auto catch_up = [&](int64_t index) {
    CatchUp(*blocks[index]);
    return Status();
  };
  root_.resources().pool.Run(std::ssize(blocks), catch_up).IgnoreError();
}

void LaggingState::RunForecast(int64_t index, Forecast& forecast) {
  if (!extents_.has_sums()) return Move(index, &forecast);
  UndoRecord unused = {};  // The delivery has caught up, so this changes nothing but the slot.
  ApplyAndForecast(root_.rule(), nullptr, &forecast,
                   ArraysWithSpare(extents_.layout().chunks[index]), unused);
}

void LaggingState::Move(int64_t index, Forecast* forecast) {
  const Layout& layout = extents_.layout();
  const Chunk& chunk = layout.chunks[index];
  const int64_t next = log_.sequence() + 1;
  BlockRecord& record = *layout.blocks[chunk.block].record;
  if (!IsMoved(chunk, next)) {
    std::optional<UpdateSettings> lagging;
    if (Lags(chunk)) {
      lagging = SettingsFor(root_.rule(), log_.committed(),
                            layout.tensors[layout.segments[chunk.segment].tensor]);
    }
    const double change =
        ApplyAndForecast(root_.rule(), lagging ? &*lagging : nullptr, forecast,
                         ArraysWithSpare(chunk), record.Begin(index, BlockRecord::kMove + next));
    if (lagging) squared_changes_[index] = change;
    StageOf(chunk)->Set(next, StageRecord::kMoved);
  }
  // Or a second move in this step would take up the undo record of this one.
  Publish(record.change, 0);
}

void LaggingState::MoveAllBack() {
  const Layout& layout = extents_.layout();
  for (const Chunk& chunk : layout.chunks) {
    if (!IsMoved(chunk, log_.sequence() + 1)) continue;
    const Segment& segment = layout.segments[chunk.segment];
    memcpy(SlotOf(segment, chunk), SpareSlotOf(segment, chunk),
           chunk.count * SizeOf(segment.dtype));
    Publish(StageOf(chunk)->word, 0);
  }
}

void LaggingState::Recover() {
  BeginStep();
  // No chunk is caught up or moved before the committed step's update has finished.
  if (root_.record().finished != log_.sequence()) return;
  for (const Block& block : extents_.layout().blocks) {
    const BlockRecord& record = *block.record;
    if (block.extent->spare() == nullptr || record.change == 0) continue;
    if (record.change == log_.sequence()) CatchUpChunk(record.chunk);
    if (record.change == BlockRecord::kMove + log_.sequence() + 1) Move(record.chunk, nullptr);
  }
}

}  // namespace offloadd
