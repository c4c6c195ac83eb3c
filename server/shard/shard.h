#ifndef SERVER_SHARD_SHARD_H_
#define SERVER_SHARD_SHARD_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/shard/inspection_lock.h"
#include "server/shard/reader.h"
#include "server/shard/shard_parts.h"

namespace offloadd {

// A shard as it was after the last request that it served.
struct ShardSummary {
  int64_t parameters = 0;
  int64_t memory_bytes = 0;
  int64_t optional_bytes = 0;  // The part of that which GiveBackMemory would free.
  int64_t disk_bytes = 0;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  std::optional<double> grad_norm;  // None until a step follows the start or a load.
  double update_seconds = 0;
  bool has_state = false;
  int64_t admissions = 0;  // Of extents and of the sums.
  int64_t sequence = 0;
  int64_t returned_sequence = 0;  // The last step whose weights the trainer no longer waits for.
  int64_t admitted_request_bytes = 0;  // A request of this size needs no admission of its own.
  std::shared_ptr<const wire::Prepare> settings;  // Only groups, loss scale and clipping.
};

// One whole step of a shard, which stays as it is until it has been read.
struct Snapshot {
  ShardSummary summary;
  std::string damage;           // Why it is not whole after all.
  bool has_statistics = false;  // Else the reader's have only the step counts.
  std::unique_ptr<Reader> reader;
};

// One rank's part of a job. It owns the parts that do the work, which shard_parts.h lists, and
// decides which thread may use them when. Thread-safe.
//
// Its records say at every instant how far each request has come, so after a kill Recover gives a
// shard on which that request can be made again. After a failed update the state is a mixture of
// two steps, and all that would read or change it fails with that error.
class Shard {
 public:
  static StatusOr<std::shared_ptr<Shard>> Create(const wire::Open& open, int64_t owner,
                                                 Resources& machine);

  // Restarts an update that was cut short. After any failure but kDataLoss, another daemon may
  // succeed.
  static StatusOr<std::shared_ptr<Shard>> Recover(int64_t id, Resources& machine);

  explicit Shard(ShardRoot root);  // For those two.

  // Ends all leases, waits for the update, and frees the shard for later daemons too.
  ~Shard();

  // None of these waits for work.
  const wire::Open& identity() const { return root_.identity(); }
  std::optional<int> node() const { return root_.resources().node; }
  bool interrupted() const { return interrupted_; }  // It was recovered with an update half done.
  std::weak_ptr<const void> memory_token() const { return memory_token_; }
  Attachment& attachment() { return attachment_; }
  Leases& leases() { return *leases_; }
  const std::shared_ptr<StepHistory>& history() const { return history_; }
  InspectionLock& inspection_lock() { return inspection_lock_; }
  ShardSummary Summarize() const;

  // These wait for the running update, and take a lease on its step. The first is for a save by the
  // trainer or for an export, and the second for inspection.
  StatusOr<std::unique_ptr<Reader>> OpenReader(bool for_trainer, wire::ShardProgress& progress);
  StatusOr<Snapshot> TakeSnapshot();

  // Frees the memory that the early update does not require. It waits for the running update.
  SpareKeeper::GivenBack GiveBackMemory();

  // A trainer's session holds this throughout each request, so that the last request of a trainer
  // that is fenced out ends before the first of the next one begins.
  absl::Mutex* trainer_mutex() ABSL_LOCK_RETURNED(trainer_mutex_) { return &trainer_mutex_; }

  // Waits for the running update, and then gives `use` the parts, which no other thread touches
  // meanwhile.
  Status AfterUpdate(absl::FunctionRef<Status(ShardParts&)> use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);

  // Waits for the running update too. But the idle work goes on, on the other blocks, since the
  // threads would otherwise stand still between a backward pass's many short requests.
  Status Deliver(const wire::Deliver& deliver) ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);

  // The requests that run beside an update.
  Status Await(const wire::Await& await, wire::Reply& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);
  Status Get(const wire::Get& get, wire::Reply& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);

  // These work even after a failed update, which the first reports as damage.
  wire::ShardProgress ProgressForNewTrainer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);
  void NoteCleanExit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_);

 private:
  // The first comes before each use of the parts, and also pauses their idle work.
  Status FinishUpdate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(parts_mutex_);
  void ResumeIdleWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(parts_mutex_);

  void RefreshSummary() ABSL_EXCLUSIVE_LOCKS_REQUIRED(parts_mutex_);
  StatusOr<std::unique_ptr<Reader>> NewReader(Leases::Holder holder)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(parts_mutex_);

  // A reader holds `parts_mutex_` while it waits for a whole update, so the trainer cannot take
  // that lock to fetch the first weights. It need not: other threads only finish updates and share
  // the layout, and neither changes what Await and Get read.
  const ShardParts& PartsBesideUpdate() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(trainer_mutex_) {
    return ABSL_TS_UNCHECKED_READ(parts_);
  }

  // First, so that it expires only when all the shard's memory is given back.
  const std::shared_ptr<const void> memory_token_ = std::make_shared<char>();
  ShardRoot root_;
  bool interrupted_ = false;  // Set before the shard is shared.
  Attachment attachment_;
  const std::shared_ptr<Leases> leases_;
  const std::shared_ptr<StepHistory> history_ = std::make_shared<StepHistory>();
  InspectionLock inspection_lock_;

  absl::Mutex trainer_mutex_;
  absl::Mutex parts_mutex_ ABSL_ACQUIRED_AFTER(trainer_mutex_);
  ShardParts parts_ ABSL_GUARDED_BY(parts_mutex_);
  mutable absl::Mutex summary_mutex_ ABSL_ACQUIRED_AFTER(parts_mutex_);
  ShardSummary summary_ ABSL_GUARDED_BY(summary_mutex_);
};

}  // namespace offloadd

#endif  // SERVER_SHARD_SHARD_H_
