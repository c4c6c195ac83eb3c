// Keeping the master in line with weights that the caller changes between steps.
#ifndef CLIENT_JOB_EDIT_TRACKER_H_
#define CLIENT_JOB_EDIT_TRACKER_H_

#include <cstdint>
#include <optional>

#include "client/pipeline/weight_receiver.h"
#include "client/pipeline/weight_scanner.h"

namespace offloadd {

// Knows which tensors' weights and master may disagree, and merges the weights into the master. It
// also notices a script that overwrites the weights of a job that has just resumed.
//
// Tensors are numbered as in the plan. It borrows what it is made from, and issues no collective of
// its own. One thread at a time. A refusal changes nothing, and any other failure ends the job.
class EditTracker {
 public:
  EditTracker(JobContext& context, const Plan& plan, WeightScanner& scanner,
              WeightReceiver& receiver)
      : context_(context), plan_(plan), scanner_(scanner), receiver_(receiver) {}

  // When the plan grows, call Scan before, MakeRoom while that can still be undone, and PlanGrew
  // once it is certain.
  Status MakeRoom() { return scanner_.Grow(); }
  void PlanGrew();

  // Sets the masters of the new tensors, from `first` on, to their weights.
  Status TakeNewWeights(int64_t first);

  // Looks for edits, once the work queued on `stream` is over. No weights may be on their way back.
  Status Scan(Stream stream);

  // The next scan may leave this tensor unread. That lapses with ForgetSkips.
  void SkipNextScan(int64_t tensor) { scanner_.SkipOnce(tensor); }
  void ForgetSkips() { scanner_.ForgetSkips(); }

  // Refuses if weights that the script does not usually edit were changed right after resuming.
  Status CheckNotOverwritten() const;

  // The tensors that this rank would merge before a step.
  Flags Unmerged() const;

  // Where a weight is not its rounded master, the master takes its value.
  Status Merge(const Flags& tensors);

  // offload_refresh.
  Status Refresh(Stream stream);

  // While the weights are not meant to be the master's, Refresh does nothing. EndPause forgets all
  // that was done to them, and must be followed by setting them from the master.
  void Pause() { is_paused_ = true; }
  Status EndPause(Stream stream);

  // The other parts of the job report with these.
  void StateWritten(int64_t tensor, wire::State state);
  void StepCommitted();
  void Resumed(int64_t step) { resumed_at_ = step; }

  // Adds to a step's settings which tensors the script edits. Restore takes that back, when all
  // weights are about to be set from the master.
  void RecordIn(wire::Prepare& settings) const;
  void Restore(const wire::Prepare& settings);

 private:
  JobContext& context_;
  const Plan& plan_;
  WeightScanner& scanner_;
  WeightReceiver& receiver_;

  Flags edited_;          // The weights have changed, and the master has not followed.
  Flags ever_edited_;     // Between two steps, so that a change after resuming is no surprise.
  Flags master_written_;  // The master has changed, and was not yet compared with the weights.
  bool is_paused_ = false;
  bool has_stepped_ = false;           // Since the job was opened or loaded.
  std::optional<int64_t> resumed_at_;  // Until a step follows, or state is loaded on purpose.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_EDIT_TRACKER_H_
