#include "client/job/device_memory.h"

namespace offloadd {

Status DeviceMemory::CheckHeld() const {
  return is_released_ ? Invalid("the job is released: call offload_reacquire first") : Status();
}

Status DeviceMemory::Release(bool weights_too, Stream stream) {
  Status ready = CheckHeld();
  ready.Update(pipeline_.sender().CheckOutsidePass("the job cannot be released"));
  if (weights_too) {
    // The weights come back through the slots, in which the gradients would be waiting.
    if (AnySet(pipeline_.sender().sent())) {
      ready.Update(Invalid("the weights cannot be released while gradients wait for a step"));
    }
    RETURN_IF_ERROR(pipeline_.AgreeOn(RankExchange::Intent::kRelease, true, ready));
    RETURN_IF_ERROR(exchange_.AgreeAll(edits_.Refresh(stream)));
  } else {
    RETURN_IF_ERROR(ready);
    RETURN_IF_ERROR(pipeline_.receiver().Drain());
  }
  ASSIGN_OR_RETURN(buffer_bytes_, context_.FreeBuffers());
  is_released_ = true;
  weights_are_released_ = weights_too;
  return {};
}

Status DeviceMemory::Reacquire(Stream stream) {
  if (!is_released_) return Invalid("the job is not released");
  Status grown = context_.GrowBuffers(buffer_bytes_);
  if (!weights_are_released_) {
    is_released_ = !grown.ok();
    return grown;
  }
  RETURN_IF_ERROR(pipeline_.AgreeOn(RankExchange::Intent::kRelease, true, grown));
  RETURN_IF_ERROR(Fatal(context_.FollowCaller(stream)));
  RETURN_IF_ERROR(loader_.RefillSlots(/*take_over=*/false).status());
  pipeline_.receiver().Start(Flags(plan_.tensor_count(), 1), /*ready=*/true);
  is_released_ = false;
  return Fatal(pipeline_.receiver().Drain());
}

}  // namespace offloadd
