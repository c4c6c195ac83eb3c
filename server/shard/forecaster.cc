#include "server/shard/forecaster.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "server/shard/chunk_update.h"

namespace offloadd {

Forecaster::Forecaster(const ShardRoot& root, const StepLog& log, const ExtentList& extents,
                       LaggingState& lagging)
    : root_(root),
      log_(log),
      extents_(extents),
      lagging_(lagging),
      idle_(
          root.resources().pool, [this] { return NextTask(); },
          [this](int64_t task) { RunTask(task); }) {}

void Forecaster::Resume() {
  if (!queue_.empty()) idle_.Resume();
}

void Forecaster::Expect(const wire::Expect& expect) {
  if (expected_ && expected_->SerializeAsString() == expect.SerializeAsString()) return;
  DropAll();
  const Layout& layout = extents_.layout();
  const bool has_window = expect.least_scale() > 0 && expect.least_scale() <= expect.most_scale();
  if (!has_window || !CheckPrepare(expect.settings(), layout.groups).ok()) return;
  expected_ = expect;
  is_last_.assign(layout.segments.size(), 0);
  list_words_.assign(layout.chunks.size(), kNone);
}

void Forecaster::MakeWayFor(const wire::Deliver& deliver) {
  const Layout& layout = extents_.layout();
  const int64_t end = std::min(deliver.end(), std::ssize(layout.segments));
  if (deliver.begin() < 0 || deliver.begin() >= end) return;
  const int64_t first_chunk = layout.segments[deliver.begin()].first_chunk;
  const int64_t end_chunk = layout.segments[end - 1].end_chunk;
  if (first_chunk >= end_chunk) return;
  queue_.Withdraw(layout.chunks[first_chunk].block, layout.chunks[end_chunk - 1].block + 1);
}

void Forecaster::NoteDelivery(const wire::Deliver& deliver) {
  if (!expected_) return;
  Drop(deliver.begin(), deliver.end());
  const Layout& layout = extents_.layout();
  std::set<int64_t> blocks;
  for (int64_t s = deliver.begin(); deliver.last() && s < deliver.end(); ++s) {
    const Segment& segment = layout.segments[s];
    if (segment.extent->spare() == nullptr || SizeOf(segment.dtype) != 2) continue;
    is_last_[s] = 1;
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
      blocks.insert(layout.chunks[c].block);
    }
  }
  // Only now, since a task may start at once, and a block may have chunks of several segments.
  for (const int64_t block : blocks) queue_.AddForecast(block, lagging_.Lags(layout.blocks[block]));
}

void Forecaster::Drop(int64_t begin_segment, int64_t end_segment) {
  if (!expected_) return;
  for (int64_t s = begin_segment; s < end_segment; ++s) {
    const Segment& segment = extents_.layout().segments[s];
    is_last_[s] = 0;
    std::fill(list_words_.begin() + segment.first_chunk, list_words_.begin() + segment.end_chunk,
              kNone);
  }
}

void Forecaster::DropAll() {
  expected_.reset();
  list_words_.clear();
  queue_.DropForecasts();
}

// A task is twice its block's number, and one more for a forecast.
std::optional<int64_t> Forecaster::NextTask() {
  const std::optional<IdleQueue::Task> task = queue_.Take();
  if (!task) return std::nullopt;
  return 2 * task->block + (task->forecasts ? 1 : 0);
}

void Forecaster::RunTask(int64_t task) {
  const std::vector<Block>& blocks = extents_.layout().blocks;
  const int64_t block = task / 2;
  if (block < std::ssize(blocks)) {  // Or its extent has been dropped.
    task % 2 == 1 ? ForecastBlock(blocks[block]) : lagging_.CatchUp(blocks[block]);
  }
  queue_.End(block);
}

bool Forecaster::MayForecast(int64_t index) const {
  const Layout& layout = extents_.layout();
  const Chunk& chunk = layout.chunks[index];
  const Segment& segment = layout.segments[chunk.segment];
  const int group = layout.tensors[segment.tensor].description->group();
  // A dampening above 1 would make SGD's result other than monotone.
  return is_last_[chunk.segment] != 0 && !Holds(index) &&
         std::isfinite(chunk.record->sum_squares) &&
         segment.record->state() ==
             (extents_.has_sums() ? SlotState::kSummed : SlotState::kGradient) &&
         !lagging_.IsMoved(chunk, log_.sequence() + 1) &&
         expected_->settings().groups(group).dampening() <= 1;
}

std::span<uint32_t> Forecaster::ListOf(const Chunk& chunk) const {
  const Block& block = extents_.layout().blocks[chunk.block];
  return block.extent->spare()->ListOf(block.extent->IndexOf(chunk),
                                       block.index * StoreShape::kBlockElements + chunk.at,
                                       chunk.count);
}

void Forecaster::ForecastBlock(const Block& block) {
  const Layout& layout = extents_.layout();
  for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
    if (!MayForecast(c)) continue;
    const Tensor& tensor = layout.tensors[layout.segments[layout.chunks[c].segment].tensor];
    const UpdateSettings near =
        SettingsFor(root_.rule(), expected_->settings(), expected_->least_scale(), tensor,
                    log_.StepsOf(tensor) + 1);
    Forecast forecast = {near, std::copysign(expected_->most_scale(), near.gradient_scale),
                         ListOf(layout.chunks[c])};
    lagging_.RunForecast(c, forecast);
    if (!forecast.overflowed) list_words_[c] = static_cast<int32_t>(forecast.list_words);
  }
}

bool Forecaster::AssumedSettingsOf(const wire::Prepare& settings, int group) const {
  const wire::Prepare& assumed = expected_->settings();
  return group < settings.groups_size() && assumed.average_decay() == settings.average_decay() &&
         assumed.groups(group).SerializeAsString() == settings.groups(group).SerializeAsString();
}

void Forecaster::FinishLagging() {
  queue_.SetCatchUps({}, false);
  queue_.DropForecasts();
  lagging_.CatchUpAll();
}

int64_t Forecaster::Judge() {
  const CommittedStep& step = log_.committed();
  const double scale = step.commit.scale();
  if (!expected_ || step.commit.skip() || scale < expected_->least_scale() ||
      scale > expected_->most_scale()) {
    DropAll();
    return 0;
  }
  const Layout& layout = extents_.layout();
  std::vector<bool> as_assumed(layout.groups);
  for (int group = 0; group < layout.groups; ++group)
    as_assumed[group] = AssumedSettingsOf(*step.settings, group);
  int64_t elements = 0;
  std::set<int64_t> will_lag;
  for (int64_t c = 0; c < std::ssize(layout.chunks); ++c) {
    const Chunk& chunk = layout.chunks[c];
    const int64_t tensor = layout.segments[chunk.segment].tensor;
    if (!step.Updates(tensor) || !as_assumed[layout.tensors[tensor].description->group()])
      list_words_[c] = kNone;
    if (!Holds(c)) continue;
    elements += chunk.count;
    will_lag.insert(will_lag.end(), chunk.block);
  }
  // With sums, the next pass needs the last blocks first. Without, the first blocks get their
  // gradients last, so the next forecasts are least sure to reach them.
  queue_.SetCatchUps(std::move(will_lag), /*descends=*/extents_.has_sums());
  return elements;
}

void Forecaster::Complete(int64_t index, const UpdateArrays& arrays) const {
  const Layout& layout = extents_.layout();
  const Chunk& chunk = layout.chunks[index];
  const Tensor& tensor = layout.tensors[layout.segments[chunk.segment].tensor];
  CompleteForecast(SettingsFor(root_.rule(), log_.committed(), tensor),
                   ListOf(chunk).first(list_words_[index]), arrays);
  lagging_.MarkReleased(chunk);
}

}  // namespace offloadd
