// One rank's part of a job, and the state machine of its steps. proto/session.proto says what each
// request means.
#ifndef SERVER_SHARD_SHARD_H_
#define SERVER_SHARD_SHARD_H_

#include <mutex>
#include <span>

#include "server/shard/attachment.h"
#include "server/shard/kept_message.h"
#include "server/shard/reader.h"
#include "server/shard/step_history.h"

namespace offloadd {

// kSessionBytes covers requests up to this size.
inline constexpr int64_t kOrdinaryRequestBytes = kMaxBatchBytes + kMaxPieceBytes / 2;

struct ShardSummary {
  int64_t parameters = 0;
  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  std::optional<double> grad_norm;  // None until a step follows the start or a load.
  double update_seconds = 0;
  bool has_state = false;
  int64_t admissions = 0;  // Of extents and of the sums.
  int64_t sequence = 0;
  std::shared_ptr<const wire::Prepare> settings;  // Only groups, loss scale and clipping.
};

// One whole step of a shard, which stays as it is until it has been read.
struct Snapshot {
  ShardSummary summary;
  std::string damage;        // Why it is not whole after all.
  bool has_figures = false;  // Else the reader's have only the step counts.
  std::unique_ptr<Reader> reader;
};

// With STORAGE_AUTO a shard takes one part in `sharers` of the RAM that is left or soon will be.
struct RamShare {
  int sharers = 1;
  int64_t returning_bytes = 0;
};

// Its records say at every instant how far each request has come, so after a kill Recover gives a
// shard on which that request can be made again.
class Shard {
 public:
  static StatusOr<std::shared_ptr<Shard>> Create(const wire::Open& open, int64_t owner,
                                                 Resources& machine);

  // Restarts an update that was cut short. After any failure but kDataLoss, another daemon may
  // succeed.
  static StatusOr<std::shared_ptr<Shard>> Recover(int64_t id, Resources& resources);

  explicit Shard(Resources& resources) : resources_(resources) {}
  ~Shard();

  // Any thread may call these.
  const wire::Open& identity() const { return open_; }
  bool interrupted() const { return interrupted_; }  // It was recovered with an update half done.
  std::optional<int> node() const { return resources_.node; }
  std::weak_ptr<const void> room() const { return room_; }  // Expires once all is given back.
  Tenancy& tenancy() { return tenancy_; }
  Leases& leases() { return *leases_; }
  ShardSummary Summarize() const;  // Never waits for work.
  StatusOr<std::unique_ptr<Reader>> Lend(bool to_trainer, wire::ShardProgress& progress);
  StatusOr<Snapshot> Snap();
  std::timed_mutex& inspection_turn() { return inspection_turn_; }
  const std::shared_ptr<History>& history() const { return history_; }
  int64_t step_bytes() const { return step_bytes_; }  // A request of this size is already admitted.
  int64_t returned() const { return returned_; }  // The last step whose weights were all asked for.

  // The rest are the trainer's requests, and need this lock.
  std::unique_lock<std::mutex> TakeTurn() { return std::unique_lock(turn_); }

  wire::ShardProgress Stand();

  // Returns the exchange buffer's descriptor, which stays the shard's.
  StatusOr<int> Add(const wire::Add& add, RamShare share);
  Status Reserve(RamShare share);

  Status Retract(const wire::Retract& retract);
  Status Put(const wire::Put& put);
  Status Get(const wire::Get& get, wire::Reply& reply);
  Status Deliver(const wire::Deliver& deliver);
  Status Discard(const wire::Discard& discard);
  Status Prepare(const wire::Prepare& prepare, wire::Reply& reply);
  Status Commit(const wire::Commit& commit, wire::Reply& reply);
  Status Await(const wire::Await& await, wire::Reply& reply);
  Status Read(const wire::Read& read, wire::Reply& reply);
  Status Write(std::span<const wire::Write* const> writes, wire::Reply& reply);
  Status Count(const wire::Count& count, wire::Reply& reply);
  Status Describe(const wire::Describe& describe, wire::Reply& reply);
  Status BeginLoad(const wire::BeginLoad& begin);
  Status AbandonLoad();
  Status Restore(const wire::Restore& restore);
  Status RefillSlots(const wire::RefillSlots& refill_slots, wire::Reply& reply);
  void NoteCleanExit();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Elements of one state in one segment.
  struct Range {
    int64_t segment;
    int state;  // A wire::State.
    int64_t offset, count;
  };
  // Gets a run of a range's values, and how many came before. It runs on several threads.
  using Visitor = absl::FunctionRef<void(size_t range, std::span<float> values, int64_t done)>;

  ShardRecord& record() const { return *records_.At<ShardRecord>(0); }
  int64_t now() const { return record().sequence & 1; }
  StateSchema schema() const { return RuleOf(open_.algorithm()).schema; }
  int states() const { return schema().size(); }
  const Layout& layout() const { return *layout_; }

  // shard.cc
  Status OpenRecords();
  Status AdmitSteps(int64_t request_bytes);
  Placement PlacementFor(RamShare share) const;
  int64_t LastingExtents() const;  // Those that neither a Retract nor a take-over drops.
  void KeepExtents(int64_t count);
  wire::ShardProgress StandLocked() const;
  void UpdateSummary();

  // updater.cc. Settle locks the shard, waits for the update in flight, and releases its slots.
  StatusOr<Lock> Settle();
  Status Run(Sweep sweep);
  Sweep::Use SumsUse(int64_t block) const;
  Status TakeIn(int64_t begin, int64_t end, int64_t number,
                absl::FunctionRef<bool(const Segment&)> chosen);
  void Fold(const Block& block, int64_t chunk, const Page& sums, int64_t number) const;
  Status CheckCommit(const wire::Commit& commit) const;
  void StartUpdate();
  bool IsDue(const Chunk& chunk) const;
  double Update(const Block& block, int64_t chunk, const Pages& pages) const;
  double SumSquaresOf(const Segment& segment) const;

  // step_statistics.cc
  void NoteSettings(const wire::Prepare& settings);
  void NoteGradients();
  void NoteStep();
  StatusOr<std::unique_ptr<Reader>> NewReader(Leases::Holder holder);

  // open_load.cc
  LoadRecord* open_load() const { return load_.size() == 0 ? nullptr : load_.At<LoadRecord>(0); }
  Status CheckNoOpenLoad() const;
  void NoteLoadWrites();
  void EndLoad();

  // state_access.cc
  StatusOr<char*> ExchangeRange(int64_t extent, int64_t offset, int64_t size) const;
  Status CheckRange(const Range& range) const;
  Status Visit(std::span<const Range> ranges, Sweep::Use use, Visitor visit);

  const std::shared_ptr<const void> room_ = std::make_shared<char>();  // First, so it goes last.
  Resources& resources_;
  wire::Open open_;
  bool interrupted_ = false;
  Budget::Grant grant_, step_grant_;
  std::atomic<int64_t> step_bytes_ = 0;
  KeptRegion records_;
  Tenancy tenancy_;
  std::shared_ptr<Leases> leases_;
  std::mutex turn_;
  std::timed_mutex inspection_turn_;
  const std::shared_ptr<History> history_ = std::make_shared<History>();
  std::atomic<int64_t> returned_ = 0;

  std::mutex mutex_;  // Guards the block below against Snap and Lend. Workers only read it.
  JournalEntry prepares_[2], commits_[2];  // By the parity of the sequence number.
  std::shared_ptr<Layout> layout_ = std::make_shared<Layout>();  // Copied if a reader has it.
  wire::Prepare prepare_;                                        // Only its settings.
  wire::Commit commit_;
  KeptRegion load_;
  std::shared_ptr<Work> update_;
  std::vector<int64_t> update_blocks_;
  bool read_ahead_ = false;  // In this step.

  // Of the last step, for inspection. A restart or a load forgets them.
  std::shared_ptr<const wire::Prepare> settings_;
  std::vector<double> gradient_squares_;          // By segment.
  std::vector<std::atomic<int64_t>> non_finite_;  // By segment, in a skipped step.
  std::vector<double> update_squares_;            // By chunk, each its worker's.
  int64_t skips_in_a_row_ = 0;

  mutable std::mutex summary_mutex_;
  ShardSummary summary_;
};

std::string JobIdText(uint64_t id);
std::string LabelOf(const Shard& shard);

}  // namespace offloadd

#endif  // SERVER_SHARD_SHARD_H_
