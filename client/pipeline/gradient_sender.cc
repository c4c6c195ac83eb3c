#include "client/pipeline/gradient_sender.h"

#include <algorithm>

namespace offloadd {

GradientSender::GradientSender(const Setup& setup, Collective& bucket_group)
    : context_(setup.context),
      exchange_(setup.exchange),
      plan_(setup.plan),
      buckets_(setup.context, setup.plan, setup.staging),
      bucket_group_(bucket_group),
      has_accumulators_(setup.has_accumulators) {}

void GradientSender::PlanGrew() {
  buckets_.PlanGrew();
  sent_.resize(plan_.tensor_count());
}

void GradientSender::ExpectPasses(int64_t count, bool may_hold) {
  expected_passes_ = count;
  may_hold_ = may_hold;
}

Status GradientSender::ReserveAccumulators() {
  if (has_accumulators_) return {};
  wire::Request request;
  request.mutable_reserve();
  RETURN_IF_ERROR(exchange_.Agree(bucket_group_, context_.Call(request).status()));
  has_accumulators_ = true;
  return {};
}

Status GradientSender::CheckOutsidePass(const char* refusal) const {
  return in_pass_ ? Invalid(refusal, " inside a backward pass") : Status();
}

Status GradientSender::BeginPass() {
  if (in_pass_) return {};
  RETURN_IF_ERROR(AnnouncePass());
  return JoinPass();
}

Status GradientSender::JoinPass() {
  RETURN_IF_ERROR(PrepareForPass());
  buckets_.BeginPass(expected_passes_ - passes_, may_hold_);
  in_pass_ = true;
  return {};
}

Status GradientSender::Send(int64_t tensor, const void* grad, DType dtype, Stream stream) {
  const TensorSpec& spec = plan_.tensor(tensor);
  if (sending_.tensor != tensor) {
    if (sent_[tensor] != 0) RETURN_IF_ERROR(PrepareToSendAgain());
    RETURN_IF_ERROR(BeginPass());
    if (sent_[tensor] != 0) last_repeat_ = passes_;
    sent_[tensor] = 1;
    sending_ = {tensor, spec.end_piece};
  }
  RETURN_IF_ERROR(Fatal(SendFullBuckets()));
  while (sending_.end_piece > spec.first_piece) {
    const int64_t piece = sending_.end_piece - 1;
    const int64_t offset = plan_.pieces()[piece].tensor_offset * SizeOf(dtype);
    RETURN_IF_ERROR(
        Fatal(SendPiece(piece, static_cast<const char*>(grad) + offset, dtype, stream)));
    sending_.end_piece = piece;
    RETURN_IF_ERROR(Fatal(SendFullBuckets()));
  }
  sending_ = {};
  return {};
}

Status GradientSender::EndPass() {
  RETURN_IF_ERROR(BeginPass());
  sending_ = {};
  RETURN_IF_ERROR(Fatal(SendRestOfPass()));
  in_pass_ = false;
  ++passes_;
  return {};
}

Status GradientSender::Flush() {
  while (true) {
    if (in_pass_) RETURN_IF_ERROR(EndPass());
    ASSIGN_OR_RETURN(const bool more,
                     exchange_.Announce(RankExchange::Intent::kStep, has_passes()));
    if (!more) break;
    RETURN_IF_ERROR(JoinPass());
  }
  buckets_.DeliverHeld();
  buckets_.BeginPass(0, false);  // For the round of late gradients.
  ExpectPasses(0, false);
  return {};
}

Status GradientSender::Discard(int64_t begin_tensor, int64_t end_tensor) {
  if (in_pass_) RETURN_IF_ERROR(EndPass());
  if (!has_passes()) return {};
  buckets_.DeliverHeld();
  wire::Request request;
  request.mutable_discard()->set_begin(begin_tensor);
  request.mutable_discard()->set_end(end_tensor);
  RETURN_IF_ERROR(context_.Call(request).status());
  std::fill(sent_.begin() + begin_tensor, sent_.begin() + end_tensor, 0);
  history_ = history_ * 1'000'003 + begin_tensor + 1;
  if (end_tensor - begin_tensor == plan_.tensor_count()) history_ = passes_ = last_repeat_ = 0;
  return {};
}

void GradientSender::StepCommitted() {
  buckets_.StepCommitted();
  std::ranges::fill(sent_, 0);
  history_ = passes_ = last_repeat_ = 0;
}

}  // namespace offloadd
