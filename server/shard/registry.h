// The daemon's shards: whose they are, who trains them, and when they go.
#ifndef SERVER_SHARD_REGISTRY_H_
#define SERVER_SHARD_REGISTRY_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/shard/admission.h"
#include "server/shard/shard.h"
#include "server/shard/shutdown.h"

namespace offloadd {

inline constexpr int kMaxShards = 1024;

// The error for a trainer whose shard another has attached to.
Status FencedOut();

// It owns the shards. A caller that holds one keeps its memory, but not its place here. A refused
// call changes nothing, except that Create may already have freed what the new shard replaces.
// Thread-safe. A `session` is a number from NewSession.
class Registry {
 public:
  using Shards = std::vector<std::shared_ptr<Shard>>;

  // A named job that has had no trainer for `keep` is freed. `resources` outlives the registry.
  Registry(Resources& resources, Seconds keep);

  // Takes over what an earlier daemon left in the descriptor store.
  void Recover();

  Resources& resources() const { return resources_; }
  Admission& admission() { return admission_; }
  const Shutdown& shutdown() const { return shutdown_; }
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
  enum class LeaveReason { kGone, kDetached, kClosed };
  void Leave(Shard& shard, int64_t session, LeaveReason how);

  // Returns how many shards it freed.
  StatusOr<int64_t> Drop(const std::string& id, const Caller& caller, bool force);

  // Frees shards whose time is up, and fails stalled readers. Call it several times a second.
  void Tick();

  // Runs the shutdown. From now on no shard is created, and a session that ends leaves its shard as
  // it is, for the next daemon.
  void Stop();
  bool stopping() const { return shutdown_.begun(); }

  // If there has been no shard for `timeout` (or, before the first, for `first_timeout`), refuses
  // all later ones and returns true.
  bool RetireIfIdle(Seconds first_timeout, Seconds timeout);

 private:
  void Insert(std::shared_ptr<Shard> shard) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Shard> Find(const wire::Open& open) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // What is removed goes into `freed`, to be destroyed without the mutex.
  void Remove(absl::FunctionRef<bool(Shard&)> goes, const std::string& why, Shards& freed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Removes the shards that a new one with `open` replaces, or says why there can be no such one.
  Status RemoveReplaced(const wire::Open& open, const Caller& caller, Shards& freed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Seconds grace_period() const { return std::min(keep_, Seconds(kTcpGraceSeconds)); }

  Resources& resources_;
  const Seconds keep_;
  std::atomic<int64_t> sessions_ = 0;
  Shutdown shutdown_;
  Admission admission_;
  mutable absl::Mutex mutex_;
  Shards shards_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point idle_since_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  bool used_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;  // No shard may be created.
};

}  // namespace offloadd

#endif  // SERVER_SHARD_REGISTRY_H_
