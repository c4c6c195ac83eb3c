#include "client/job/edit_tracker.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "client/job/write_batch.h"

namespace offloadd {

void EditTracker::PlanGrew() {
  edited_.resize(plan_.tensor_count());
  ever_edited_.resize(plan_.tensor_count());
  master_written_.resize(plan_.tensor_count());
}

Status EditTracker::TakeNewWeights(int64_t first) {
  RETURN_IF_ERROR(scanner_.Scan(edited_));
  WriteBatch batch(context_);
  for (int64_t tensor = first; tensor < plan_.tensor_count(); ++tensor) {
    RETURN_IF_ERROR(batch.AddWeights(plan_, tensor, /*merge=*/false));
    edited_[tensor] = 0;
  }
  return batch.Flush();
}

Status EditTracker::Scan(Stream stream) {
  RETURN_IF_ERROR(context_.FollowCaller(stream));
  RETURN_IF_ERROR(Fatal(scanner_.Scan(edited_)));  // Half a scan would leave its sums wrong.
  if (has_stepped_) JoinFlags(ever_edited_, edited_);
  return {};
}

Status EditTracker::CheckNotOverwritten() const {
  if (!resumed_at_) return {};
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    if (edited_[tensor] == 0 || ever_edited_[tensor] != 0) continue;
    return Invalid("the weights of ", Quoted(plan_.tensor(tensor).name()),
                   " were overwritten after the job resumed at step ", *resumed_at_,
                   ", which would undo its training. Load or initialize the model's weights before "
                   "making the optimizer");
  }
  return {};
}

Flags EditTracker::Unmerged() const {
  Flags tensors = edited_;
  JoinFlags(tensors, master_written_);
  return tensors;
}

Status EditTracker::Merge(const Flags& tensors) {
  WriteBatch batch(context_);
  bool warned = false;
  for (int64_t tensor = 0; tensor < plan_.tensor_count(); ++tensor) {
    if (tensors[tensor] == 0) continue;
    const bool checks = master_written_[tensor] != 0 && !warned;
    if (checks) RETURN_IF_ERROR(Fatal(batch.Flush()));
    const int64_t before = batch.replaced();
    RETURN_IF_ERROR(Fatal(batch.AddWeights(plan_, tensor, /*merge=*/true)));
    if (checks) RETURN_IF_ERROR(Fatal(batch.Flush()));
    if (checks && batch.replaced() > before) {
      warned = true;
      Log("warning: the weights of ", Quoted(plan_.tensor(tensor).name()),
          " are not those of the optimizer state that was loaded. Training goes on from the "
          "weights; to resume a run, load the model's state too.");
    }
    edited_[tensor] = master_written_[tensor] = 0;
  }
  return Fatal(batch.Flush());
}

Status EditTracker::EndPause(Stream stream) {
  is_paused_ = false;
  Flags ignored(plan_.tensor_count(), 0);
  RETURN_IF_ERROR(context_.FollowCaller(stream));
  return scanner_.Scan(ignored);
}

Status EditTracker::Refresh(Stream stream) {
  if (is_paused_) return {};
  RETURN_IF_ERROR(receiver_.Drain());
  RETURN_IF_ERROR(Scan(stream));
  RETURN_IF_ERROR(CheckNotOverwritten());
  if (!scanner_.enabled()) std::ranges::fill(edited_, 1);
  return Merge(Flags(edited_));
}

void EditTracker::StateWritten(int64_t tensor, wire::State state) {
  if (state == wire::STATE_MASTER) master_written_[tensor] = 1;
  resumed_at_.reset();
}

void EditTracker::StepCommitted() {
  has_stepped_ = true;
  resumed_at_.reset();
}

void EditTracker::RecordIn(wire::Prepare& settings) const {
  settings.clear_edited_tensors();
  for (int64_t tensor = 0; tensor < std::ssize(ever_edited_); ++tensor) {
    if (ever_edited_[tensor] != 0) settings.add_edited_tensors(tensor);
  }
}

void EditTracker::Restore(const wire::Prepare& settings) {
  for (Flags* flags : {&edited_, &ever_edited_, &master_written_}) std::ranges::fill(*flags, 0);
  for (const int64_t tensor : settings.edited_tensors()) {
    if (tensor >= 0 && tensor < plan_.tensor_count()) ever_edited_[tensor] = 1;
  }
  has_stepped_ = false;
  resumed_at_.reset();
}

}  // namespace offloadd
