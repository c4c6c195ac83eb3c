#include "client/job/average_view.h"

namespace offloadd {

Status AverageView::CheckNotShown() const {
  return is_shown_ ? Invalid(
                         "the model has its averaged weights, so it cannot be trained, loaded or "
                         "released now")
                   : Status();
}

Status AverageView::Check(bool average) const {
  if (!options_.average_decay) return Invalid("the job keeps no average");
  if (average == is_shown_) return Invalid("the model has those weights already");
  // They come through the slots, in which the gradients would be waiting.
  if (AnySet(pipeline_.sender().sent()))
    return Invalid("the average cannot be shown while gradients wait for a step");
  return {};
}

Status AverageView::Show(bool average, Stream stream) {
  RETURN_IF_ERROR(pipeline_.AgreeOn(RankExchange::Intent::kRelease, true, Check(average)));
  RETURN_IF_ERROR(
      exchange_.AgreeAll(average ? edits_.Refresh(stream) : Fatal(edits_.EndPause(stream))));
  if (average) edits_.Pause();
  is_shown_ = average;
  RETURN_IF_ERROR(loader_.RefillSlots(/*take_over=*/false, average).status());
  pipeline_.receiver().Start(Flags(plan_.tensor_count(), 1), /*ready=*/true);
  return Fatal(pipeline_.receiver().Drain());
}

}  // namespace offloadd
