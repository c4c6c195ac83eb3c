// What a shard notes about its last step, for inspection and for the log.
#include <bit>
#include <cmath>

#include "base/log.h"
#include "kernels/value_counts.h"
#include "server/shard/shard.h"

namespace offloadd {
namespace {

constexpr int kMostOverflowedNames = 16;

void LogSkip(const Shard& shard, const v1::StepEvent& event, int64_t in_a_row) {
  // A job that skips every step must not fill the journal.
  if (event.overflowed().empty() || !std::has_single_bit(static_cast<uint64_t>(in_a_row))) return;
  const int64_t more = event.overflowed_tensors() - 1;
  Log(LabelOf(shard), " skipped the step after ", event.step(),
      in_a_row > 1 ? absl::StrCat(", ", in_a_row, " times in a row") : "",
      ": the gradient is not finite in ", Quoted(event.overflowed(0)),
      more > 0 ? absl::StrCat(" and ", more, " more") : "");
}

}  // namespace

void Shard::NoteSettings(const wire::Prepare& settings) {
  auto kept = std::make_shared<wire::Prepare>();
  *kept->mutable_groups() = settings.groups();
  kept->set_loss_scale(settings.loss_scale());
  kept->set_max_grad_norm(settings.max_grad_norm());
  settings_ = std::move(kept);
}

void Shard::NoteGradients() {
  gradient_squares_.clear();
  for (const Segment& segment : layout().segments)
    gradient_squares_.push_back(SumSquaresOf(segment));
  non_finite_ = decltype(non_finite_)(commit_.skip() ? layout().segments.size() : 0);
  if (!commit_.skip()) return;
  const auto is_bad = [&](const Chunk& chunk) {
    return !std::isfinite(gradient_squares_[chunk.segment]) &&
           !std::isfinite(chunk.record->sum_squares);
  };
  const bool summed = record().accumulating != 0;
  Sweep sweep;
  for (const Chunk& chunk : layout().chunks) {
    if (!is_bad(chunk) || (!sweep.stops.empty() && sweep.stops.back().block == chunk.block))
      continue;
    sweep.stops.push_back(
        {chunk.block, Sweep::Use::kNone, summed ? Sweep::Use::kRead : Sweep::Use::kNone});
  }
  sweep.work = [&](int64_t /*stop*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout().chunks[c];
      const Segment& segment = layout().segments[chunk.segment];
      if (!is_bad(chunk)) continue;
      non_finite_[chunk.segment] +=
          summed ? CountNonFinite(pages.sums.plane(0) + chunk.at, DType::kFloat32, chunk.count)
                 : CountNonFinite(SlotOf(segment, chunk), segment.dtype, chunk.count);
    }
  };
  Run(std::move(sweep)).IgnoreError();  // These sums are never used again.
}

void Shard::NoteStep() {
  v1::StepEvent event;
  event.set_id(JobIdText(open_.job_id()));
  event.set_rank(open_.rank());
  event.set_model_parallel_rank(open_.model_parallel_rank());
  event.set_sequence(record().sequence);
  event.set_step(record().steps[now()]);
  event.set_skipped(commit_.skip());
  event.set_grad_norm(commit_.grad_norm());
  event.set_loss_scale(settings_->loss_scale());
  event.set_lr(settings_->groups().empty() ? 0 : settings_->groups(0).lr());
  event.set_unix_time(UnixTime());
  int64_t bytes = 0, named = -1;
  for (size_t s = 0; s < layout().segments.size(); ++s) {
    const Segment& segment = layout().segments[s];
    if (!commit_.skip() && commit_.updated()[segment.tensor] != 0) {
      const int64_t gradient = record().accumulating != 0 ? 4 : SizeOf(segment.dtype);
      bytes += segment.count * (2 * schema().element_bytes() + gradient + SizeOf(segment.dtype));
    }
    if (std::isfinite(gradient_squares_[s]) ||
        std::exchange(named, segment.tensor) == segment.tensor)
      continue;
    event.set_overflowed_tensors(event.overflowed_tensors() + 1);
    if (event.overflowed_size() < kMostOverflowedNames) {
      event.add_overflowed(layout().tensors[segment.tensor].description->name());
    }
  }
  event.set_update_bytes(bytes);
  skips_in_a_row_ = commit_.skip() ? skips_in_a_row_ + 1 : 0;
  if (bytes == 0) returned_ = record().sequence;
  LogSkip(*this, event, skips_in_a_row_);
  history_->Begin(std::move(event), update_);
}

StatusOr<std::unique_ptr<Reader>> Shard::NewReader(Leases::Holder holder) {
  std::vector<TensorFigures> tensors;
  tensors.reserve(layout().tensors.size());
  for (const Tensor& tensor : layout().tensors) tensors.push_back({tensor.steps[now()]});
  const double unscale = commit_.unscale() != 0
                             ? commit_.unscale()
                             : 1 / (settings_->loss_scale() * open_.world_size());
  // Segments that were added since have no figures.
  for (size_t s = 0; s < std::min(gradient_squares_.size(), layout().segments.size()); ++s) {
    const Segment& segment = layout().segments[s];
    TensorFigures& figures = tensors[segment.tensor];
    figures.gradient_squares += gradient_squares_[s] * unscale * unscale;
    if (s < non_finite_.size()) figures.non_finite_gradients += non_finite_[s];
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
      figures.update_squares += update_squares_[c];
    }
  }
  ASSIGN_OR_RETURN(auto lease, leases_->Take(layout_, holder));
  return std::make_unique<Reader>(leases_, std::move(lease), std::move(tensors), states(),
                                  CheckNoOpenLoad(), resources_);
}

StatusOr<Snapshot> Shard::Snap() {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  ASSIGN_OR_RETURN(auto reader, NewReader(Leases::Holder::kInspection));
  const bool stepped = !gradient_squares_.empty() || layout().segments.empty();
  return Snapshot{Summarize(), StandLocked().damage(), stepped, std::move(reader)};
}

}  // namespace offloadd
