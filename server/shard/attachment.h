#ifndef SERVER_SHARD_ATTACHMENT_H_
#define SERVER_SHARD_ATTACHMENT_H_

#include <cstdint>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "server/runtime/caller.h"
#include "server/runtime/descriptor_store.h"
#include "server/shard/records.h"

namespace offloadd {

// Which trainer is attached to a shard, or since when none has been. It owns the descriptor by
// which it watches that trainer's process. Thread-safe, and nothing here fails.
class Attachment {
 public:
  // Takes up a new record, or one that an earlier daemon left. Both arguments outlive it.
  Attachment(ShardRecord& record, DescriptorStore& descriptor_store);

  int64_t owner() const { return owner_; }  // The user who made the job.
  int64_t epoch() const;
  std::string client() const;  // Empty while there is no trainer.

  // `session` is a number that no other session has.
  bool IsHeldBy(int64_t session) const;

  // Attaches a new trainer, which fences out the one before.
  void BeginEpoch(int64_t session, const Caller& caller);

  // Attaches the same trainer on a new connection.
  void Reconnect(int64_t session, const Caller& caller);

  // `unmapped`: the trainer has said that it is done with the exchange buffers.
  void Leave(bool unmapped);

  // Leave, for a trainer whose TCP connection was lost. It may be alive, and come back.
  void LoseConnection();
  bool connection_lost() const;

  // Whether an earlier trainer may still write to the exchange buffers.
  bool exposed() const;
  void ClearExposed();

  // How long there has been no trainer, or negative. After a restart, one whose process can be
  // watched is waited for as long as it lives. `ended` is set if that process is known to be over.
  Seconds TimeWithoutTrainer(bool& ended);

 private:
  bool ProcessHasEnded() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t owner_;
  DescriptorStore& descriptor_store_;
  mutable absl::Mutex mutex_;
  AttachmentRecord* const record_ ABSL_PT_GUARDED_BY(mutex_);
  int64_t* const connection_lost_ ABSL_PT_GUARDED_BY(mutex_);
  int64_t session_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string client_ ABSL_GUARDED_BY(mutex_);
  UniqueFd process_ ABSL_GUARDED_BY(mutex_);
  DescriptorStore::Ticket process_ticket_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // SERVER_SHARD_ATTACHMENT_H_
