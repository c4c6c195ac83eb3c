#include "server/shard/step_statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "kernels/value_counts.h"

namespace offloadd {
namespace {

constexpr int kMostOverflowedNames = 16;

}  // namespace

void StepStatistics::NoteStep(const GradientIntake& gradients) {
  const bool skipped = log_.committed().commit.skip();
  gradient_squares_.clear();
  for (const Segment& segment : extents_.layout().segments) {
    gradient_squares_.push_back(gradients.SumSquaresOf(segment));
  }
  non_finite_ = decltype(non_finite_)(skipped ? gradient_squares_.size() : 0);
  if (skipped) CountNonFiniteGradients();
  skips_in_a_row_ = skipped ? skips_in_a_row_ + 1 : 0;
  v1::StepEvent event = EventOfStep();
  LogSkip(event);
  history_.Begin(std::move(event), updater_.work());
}

void StepStatistics::Forget() {
  gradient_squares_.clear();
  history_.ForgetLastSkipped();
}

// Only for a skipped step, whose update leaves the gradients where they are.
void StepStatistics::CountNonFiniteGradients() {
  using Use = BlockLoop::Use;
  const Layout& layout = extents_.layout();
  const auto is_bad = [&](const Chunk& chunk) {
    return !std::isfinite(gradient_squares_[chunk.segment]) &&
           !std::isfinite(chunk.record->sum_squares);
  };
  const bool summed = extents_.has_sums();
  BlockLoop loop;
  for (const Chunk& chunk : layout.chunks) {
    if (!is_bad(chunk) || loop.EndsWith(chunk.block)) continue;
    loop.items.push_back({chunk.block, Use::kNone, summed ? Use::kRead : Use::kNone});
  }
  loop.body = [&](int64_t /*item*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout.chunks[c];
      const Segment& segment = layout.segments[chunk.segment];
      if (!is_bad(chunk)) continue;
      non_finite_[chunk.segment] +=
          summed ? CountNonFinite(pages.sums.plane(0) + chunk.at, DType::kFloat32, chunk.count)
                 : CountNonFinite(SlotOf(segment, chunk), segment.dtype, chunk.count);
    }
  };
  // These sums are never used again, so a failure to read them does no harm.
  RunLoop(root_.resources().pool, layout, std::move(loop)).IgnoreError();
}

v1::StepEvent StepStatistics::EventOfStep() const {
  const wire::Open& open = root_.identity();
  const Layout& layout = extents_.layout();
  const CommittedStep& step = log_.committed();
  v1::StepEvent event;
  event.set_id(JobIdText(open.job_id()));
  event.set_rank(open.rank());
  event.set_model_parallel_rank(open.model_parallel_rank());
  event.set_sequence(log_.sequence());
  event.set_step(log_.steps());
  event.set_skipped(step.commit.skip());
  event.set_grad_norm(step.commit.grad_norm());
  event.set_loss_scale(step.settings->loss_scale());
  event.set_lr(step.settings->groups().empty() ? 0 : step.settings->groups(0).lr());
  event.set_unix_time(UnixTime());
  // Little is moved for a forecast weight between the commit and its release.
  event.set_update_bytes(
      std::llround(static_cast<double>(BytesMovedByUpdate()) * (1 - updater_.early())));
  event.set_early(updater_.early());
  event.set_waited_seconds(step.commit.waited_seconds());
  int64_t named = -1;
  for (size_t s = 0; s < layout.segments.size(); ++s) {
    const int64_t tensor = layout.segments[s].tensor;
    if (std::isfinite(gradient_squares_[s]) || std::exchange(named, tensor) == tensor) continue;
    event.set_overflowed_tensors(event.overflowed_tensors() + 1);
    if (event.overflowed_size() < kMostOverflowedNames) {
      event.add_overflowed(layout.tensors[tensor].description->name());
    }
  }
  return event;
}

// The state is read and written, the gradient is read, and the weights are written.
int64_t StepStatistics::BytesMovedByUpdate() const {
  const int64_t state = root_.rule().schema.element_bytes();
  int64_t bytes = 0;
  for (const Segment& segment : extents_.layout().segments) {
    if (!log_.committed().Updates(segment.tensor)) continue;
    const int64_t gradient = SizeOf(extents_.has_sums() ? DType::kFloat32 : segment.dtype);
    bytes += segment.count * (2 * state + gradient + SizeOf(segment.dtype));
  }
  return bytes;
}

void StepStatistics::LogSkip(const v1::StepEvent& event) const {
  // A job that skips every step must not fill the log.
  if (event.overflowed().empty() || !std::has_single_bit(static_cast<uint64_t>(skips_in_a_row_))) {
    return;
  }
  const int64_t more = event.overflowed_tensors() - 1;
  Log(LabelOf(root_.identity()), " skipped the step after ", event.step(),
      skips_in_a_row_ > 1 ? absl::StrCat(", ", skips_in_a_row_, " times in a row") : "",
      ": the gradient is not finite in ", Quoted(event.overflowed(0)),
      more > 0 ? absl::StrCat(" and ", more, " more") : "");
}

std::vector<TensorStatistics> StepStatistics::ByTensor() const {
  const Layout& layout = extents_.layout();
  const CommittedStep& step = log_.committed();
  std::vector<TensorStatistics> tensors;
  tensors.reserve(layout.tensors.size());
  for (const Tensor& tensor : layout.tensors) tensors.push_back({log_.StepsOf(tensor)});
  const double unscale = step.commit.unscale() != 0
                             ? step.commit.unscale()
                             : 1 / (step.settings->loss_scale() * root_.identity().world_size());
  // Segments that were added since the step have no statistics.
  for (size_t s = 0; s < std::min(gradient_squares_.size(), layout.segments.size()); ++s) {
    const Segment& segment = layout.segments[s];
    TensorStatistics& tensor = tensors[segment.tensor];
    tensor.gradient_squares += gradient_squares_[s] * unscale * unscale;
    if (s < non_finite_.size()) tensor.non_finite_gradients += non_finite_[s];
    for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
      tensor.update_squares += updater_.SquaredChangeOf(c);
    }
  }
  return tensors;
}

}  // namespace offloadd
