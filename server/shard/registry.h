// The daemon's shards: whose they are, who trains them, and when they go.
#ifndef SERVER_SHARD_REGISTRY_H_
#define SERVER_SHARD_REGISTRY_H_

#include <list>

#include "server/shard/shard.h"

namespace offloadd {

inline constexpr int kMaxShards = 1024;

inline constexpr char kFencedMessage[] =
    "another trainer has attached to this job, so this one is fenced out";

// Thread-safe. A `session` is a number from NewSession.
class Registry {
 public:
  using Shards = std::vector<std::shared_ptr<Shard>>;

  // A named job that has had no trainer for `keep` is freed.
  Registry(Resources& resources, Seconds keep) : resources_(resources), keep_(keep) {}

  // Takes over what an earlier daemon left in the descriptor store.
  void Recover();

  Resources& resources() const { return resources_; }
  Shards All() const;
  bool HasTrainers() const;
  int64_t NewSession() { return ++sessions_; }

  // These follow wire::Mode. Attach returns null if there is no such shard.
  StatusOr<std::shared_ptr<Shard>> Create(const wire::Open& open, const Caller& caller,
                                          int64_t session);
  StatusOr<std::shared_ptr<Shard>> Reconnect(const wire::Open& open, const Caller& caller,
                                             int64_t session);
  std::shared_ptr<Shard> Attach(const wire::Open& open, const Caller& caller, int64_t session,
                                wire::Reply& reply);
  StatusOr<std::shared_ptr<Shard>> FindToRead(const wire::Open& open, const Caller& caller) const;

  // Nothing happens unless `session` holds the shard.
  enum class Parting { kGone, kDetached, kClosed };
  void Leave(Shard& shard, int64_t session, Parting how);

  // Returns how many shards it freed.
  StatusOr<int64_t> Drop(const std::string& id, const Caller& caller, bool force);

  // Lets a job's shards on this node take their RAM one at a time, each knowing how many are left.
  Status Share(const Shard& shard, absl::FunctionRef<Status(RamShare)> admit);

  // Frees shards whose time is up, and fails stalled readers. Call it several times a second.
  void Tick();

  // Waits until the steps that were committed are over and their trainers have the weights. From
  // now on, a session that ends leaves its shard as it is, for the next daemon.
  void Stop();
  bool stopping() const { return stopping_; }

  // Whether a step may be committed. If not, it first waits until Stop is over.
  bool TakesCommits() const;

  // If there has been no shard for `patience` (or, before the first, for `first_patience`), refuses
  // all later ones and returns true.
  bool RetireIfIdle(Seconds first_patience, Seconds patience);

 private:
  struct Entry {
    std::shared_ptr<Shard> shard;
    std::shared_ptr<std::mutex> sharing = std::make_shared<std::mutex>();  // One for each job.
  };

  // These need the mutex. What is removed goes into `freed`, to be destroyed without it.
  void Insert(std::shared_ptr<Shard> shard);
  void Remove(absl::FunctionRef<bool(Shard&)> goes, const std::string& why, Shards& freed);
  Status MakeWay(const wire::Open& open, const Caller& caller, Shards& freed);
  std::shared_ptr<Shard> Find(const wire::Open& open) const;

  Seconds grace() const { return std::min(keep_, Seconds(kTcpGraceSeconds)); }

  // Unnamed jobs that have lost their TCP connections keep their grace, since their trainers may be
  // alive. But `open` may be of the trainer that replaces one. So if `admit` finds no room, it is
  // called again as each of them is freed or comes back.
  Status AdmitAfterGrace(const wire::Open& open,
                         absl::FunctionRef<Status(int64_t bytes_in_grace)> admit);

  Resources& resources_;
  const Seconds keep_;
  std::atomic<int64_t> sessions_ = 0;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  Clock::time_point idle_since_ = Clock::now();
  bool used_ = false;
  bool stopped_ = false;
  std::atomic<bool> stopping_ = false, drained_ = false;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_REGISTRY_H_
