#ifndef SERVER_SHARD_GRADIENT_INTAKE_H_
#define SERVER_SHARD_GRADIENT_INTAKE_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "server/shard/extent_list.h"
#include "server/shard/lagging_state.h"
#include "server/shard/shard_root.h"
#include "server/shard/step_log.h"

namespace offloadd {

// Takes in the gradients that a trainer has put in the slots. It finds their sums of squares, adds
// them to the fp32 sums if the shard has those, and records which segments have a gradient.
//
// A segment's record takes a delivery's number only after all its chunks are done. After a kill the
// trainer sends the delivery again, with the slots unchanged, and the work is repeated. Only adding
// to a sum could then count twice, and AddChunkToSum in the source file says why it does not.
//
// One thread at a time, and no update may be running. A refused request changes nothing. After the
// failure of a store, which is kDataLoss, the sums of that step must not be used.
class GradientIntake {
 public:
  // All of these outlive it.
  GradientIntake(const ShardRoot& root, StepLog& log, const ExtentList& extents,
                 LaggingState& lagging)
      : root_(root), log_(log), extents_(extents), lagging_(lagging) {}

  Status Deliver(const wire::Deliver& deliver);
  void Discard(const wire::Discard& discard);

  // Moves the gradients that were delivered before the extents had sums into those.
  Status MoveSlotsToSums();

  // Forgets all gradients. ReleaseSlots is for those that a finished step has used.
  void DiscardAll();
  void ReleaseSlots();

  // Refuses a commit that could not be applied to the gradients here.
  Status CheckCommit(const wire::Commit& commit) const;

  double SumSquaresOf(const Segment& segment) const;  // Zero if it has no gradient.
  int64_t deliveries() const { return root_.record().deliveries; }

 private:
  Status TakeIn(int64_t begin, int64_t end, int64_t number, wire::Deliver::Source source,
                absl::FunctionRef<bool(const Segment&)> chosen);

  const ShardRoot& root_;
  StepLog& log_;
  const ExtentList& extents_;
  LaggingState& lagging_;
  int64_t read_ahead_for_ = 0;  // The last step for which the stores were told to read ahead.
};

}  // namespace offloadd

#endif  // SERVER_SHARD_GRADIENT_INTAKE_H_
