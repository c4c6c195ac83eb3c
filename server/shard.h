// One rank's part of a job, and the state machine of its steps. proto/session.proto says what each
// request means.
#ifndef SERVER_SHARD_H_
#define SERVER_SHARD_H_

#include <array>
#include <mutex>
#include <span>

#include "server/extent.h"
#include "server/journal.h"

namespace offloadd {

struct ShardSummary {
  int64_t parameters = 0;
  int64_t memory_bytes = 0;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  double grad_norm = 0;
  double update_seconds = 0;
};

struct TensorSummary {
  wire::Tensor description;
  int64_t steps = 0;
  int64_t elements = 0;
  std::array<double, 3> sum_squares = {};  // As in ChunkState.
};

// One session thread makes the requests. Any thread may call Summarize and Inspect.
class Shard {
 public:
  static StatusOr<std::shared_ptr<Shard>> Create(const wire::Open& open, std::string client,
                                                 Resources resources);
  Shard(wire::Open open, std::string client, Resources resources)
      : open_(std::move(open)), client_(std::move(client)), resources_(resources) {}
  ~Shard();

  const wire::Open& identity() const { return open_; }
  const std::string& client() const { return client_; }
  int64_t epoch() const { return record().epoch; }

  // Returns the exchange buffer's descriptor, which stays the shard's.
  StatusOr<int> Add(const wire::Add& add);
  Status Retract();
  Status Reserve();
  Status Put(const wire::Put& put);
  Status Get(const wire::Get& get, wire::Reply& reply);
  Status Deliver(const wire::Deliver& deliver);
  Status Discard(const wire::Discard& discard);
  Status Prepare(const wire::Prepare& prepare, wire::Reply& reply);
  Status Commit(const wire::Commit& commit, wire::Reply& reply);
  Status Await(const wire::Await& await, wire::Reply& reply);
  Status Read(const wire::Read& read, wire::Reply& reply);
  Status Write(const wire::Write& write, wire::Reply& reply);
  Status Count(const wire::Count& count, wire::Reply& reply);

  // Never waits for work.
  ShardSummary Summarize() const;

  // All tensors; or, if `name` is given, that one with the sums of squares of its state.
  StatusOr<std::vector<TensorSummary>> Inspect(const std::string& name);

 private:
  // Chunks in ascending order, in tasks large enough to be worth scheduling.
  struct Tasks {
    void Append(const Layout& layout, const Segment& segment);
    std::vector<int64_t> chunks;
    std::vector<size_t> starts;  // Indexes into `chunks`.
    int64_t last_task_elements = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  ShardRecord& record() const { return *records_.At<ShardRecord>(0); }
  LaneRecord& lane_record(int lane) const {
    return records_.At<LaneRecord>(sizeof(ShardRecord))[lane];
  }

  // Locks the shard, waits for the update in flight, and releases its slots.
  StatusOr<Lock> Settle();

  // `tasks` must outlive the work.
  std::shared_ptr<Work> Start(const Tasks& tasks,
                              std::function<Status(int64_t chunk, int lane)> run);
  void Fold(int64_t index, int lane, int64_t delivery);
  Status Update(int64_t index, int lane);
  Status CheckCommit(const wire::Commit& commit) const;
  StatusOr<char*> ExchangeRange(int64_t extent, int64_t offset, int64_t size) const;

  // Calls `use` with each run of one state's values in a segment's range, and how many came before.
  using Visitor = absl::FunctionRef<void(std::span<float> values, int64_t done)>;
  Status Visit(int64_t segment, int state, int64_t offset, int64_t count, bool modify, Visitor use);

  void LayoutChanged();
  void UpdateSummary();

  const wire::Open open_;
  const std::string client_;
  const Resources resources_;

  std::mutex mutex_;  // Guards the block below against Inspect. Workers only read it.
  Budget::Grant grant_;
  Region records_;  // The ShardRecord, a LaneRecord for each thread, then the serialized Open.
  JournalEntry prepares_[2], commits_[2];  // By the parity of the sequence number.
  std::vector<std::unique_ptr<Extent>> extents_;
  std::vector<Budget::Grant> accumulator_grants_;
  Layout layout_;
  int64_t parameters_ = 0;
  int64_t groups_ = 0;
  bool retractable_ = false;
  bool accumulating_ = false;
  bool prepared_ = false;
  wire::Prepare prepare_;
  wire::Commit commit_;
  Tasks update_tasks_;
  std::shared_ptr<Work> update_;

  mutable std::mutex summary_mutex_;
  ShardSummary summary_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_H_
