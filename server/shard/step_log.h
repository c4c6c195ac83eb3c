#ifndef SERVER_SHARD_STEP_LOG_H_
#define SERVER_SHARD_STEP_LOG_H_

#include <cstdint>
#include <memory>

#include "proto/limits.h"
#include "server/shard/kept_message.h"
#include "server/shard/layout.h"
#include "server/shard/shard_root.h"

namespace offloadd {

// kSessionBytes covers requests up to this size.
inline constexpr int64_t kOrdinaryRequestBytes = kMaxBatchBytes + kMaxPieceBytes / 2;

// For a request that cannot follow the ones before it.
template <typename... Parts>
Status OutOfOrder(const Parts&... parts) {
  return Error(absl::StatusCode::kFailedPrecondition, parts...);
}

// All that is needed to apply a step to the state.
struct CommittedStep {
  bool Updates(int64_t tensor) const { return !commit.skip() && commit.updated()[tensor] != 0; }

  // How many steps the tensor has had, with this one. It holds until two more are committed.
  int64_t StepsOf(const Tensor& tensor) const { return tensor.steps[commit.sequence() & 1]; }

  std::shared_ptr<const wire::Prepare> settings;  // Only groups, loss scale, clipping and decay.
  wire::Commit commit;                            // Empty before the first step, and after a load.
};

// Which step a shard is at: the last one committed, the next one if it is prepared, and the step
// counts of the job and of each tensor. It owns the memfds that keep those two steps' messages.
//
// All that it keeps exists twice, for even and for odd sequence numbers. A step is written to the
// half that is not current, and one store to the sequence number then makes that half current. So a
// kill leaves either the step before or the whole new one.
//
// One thread at a time. A refused request leaves the steps as they were, though memory that it has
// had admitted stays so.
class StepLog {
 public:
  // `root` outlives it.
  explicit StepLog(const ShardRoot& root);

  // Takes up what an earlier daemon left. Call both, the second once the extents are known.
  Status Recover();
  void RecoverAdmission(const Layout& layout);

  int64_t sequence() const { return record_.sequence; }  // Skipped steps count too.
  int64_t steps() const { return record_.steps[current()]; }
  int64_t skipped_steps() const { return record_.skipped_steps[current()]; }
  int64_t StepsOf(const Tensor& tensor) const { return tensor.steps[current()]; }
  int64_t used_extents() const { return record_.used_extents[current()]; }
  bool prepared() const { return record_.prepared == record_.sequence + 1; }
  const CommittedStep& committed() const { return committed_; }

  int64_t admitted_request_bytes() const { return admitted_request_bytes_; }
  int64_t memory_bytes() const { return Budget::BytesOf(grant_); }

  // Makes room for the steps of `layout` with `add` appended, so that no commit can run short.
  Status MakeRoomForSteps(const Layout& layout, const wire::Add& add);

  // Call the check first. A second Prepare of the same step replaces the first.
  Status CheckIsNext(const wire::Prepare& prepare) const;
  Status Prepare(const wire::Prepare& prepare, const Layout& layout);

  // Call it before any change to the gradients or the extents, since the ranks decide on a step
  // from the reply to its Prepare. A kill after it only makes the trainer prepare again.
  void CancelPrepare() { Publish(record_.prepared, 0); }

  // Commit needs a `commit` that is no repeat and has passed the check.
  bool IsRepeat(const wire::Commit& commit) const;
  Status CheckPrepared(const wire::Commit& commit) const;
  Status Commit(const wire::Commit& commit, const Layout& layout);

  // These change the current step in place. Restore takes many stores, so its caller marks the
  // state as overwritten meanwhile. After MakeRoomForRestore it cannot fail.
  void SetSteps(int64_t steps) { Publish(record_.steps[current()], steps); }
  void SetStepsOf(const Tensor& tensor, int64_t steps) { Publish(tensor.steps[current()], steps); }
  Status MakeRoomForRestore(int64_t settings_bytes);
  Status Restore(const wire::Restore& restore, const Layout& layout);

  // The next step or Restore clears this.
  void NoteCleanExit() { Publish(record_.since_3.left_cleanly, record_.sequence + 1); }

  // Sets the fields that are about steps, but for the two Prepares.
  void Report(wire::ShardProgress& progress) const;

  // The whole messages, as the trainer sent them. The second needs prepared().
  void LoadLastPrepare(wire::Prepare& prepare) const { prepares_[current()].Load(prepare); }
  void LoadNextPrepare(wire::Prepare& prepare) const { prepares_[next()].Load(prepare); }

 private:
  int64_t current() const { return record_.sequence & 1; }
  int64_t next() const { return 1 - current(); }
  Status Admit(int64_t request_bytes);

  ShardRecord& record_;
  Resources& resources_;
  Budget::Grant grant_;
  int64_t admitted_request_bytes_ = 0;
  KeptMessage prepares_[2], commits_[2];  // By the parity of the sequence number.
  CommittedStep committed_;
  std::shared_ptr<const wire::Prepare> prepared_settings_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_STEP_LOG_H_
