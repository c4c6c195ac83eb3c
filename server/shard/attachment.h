#ifndef SERVER_SHARD_ATTACHMENT_H_
#define SERVER_SHARD_ATTACHMENT_H_

#include <mutex>

#include "base/clock.h"
#include "server/runtime/caller.h"
#include "server/runtime/descriptor_store.h"
#include "server/shard/records.h"

namespace offloadd {

// Which trainer has a shard, and since when it has had none. Thread-safe.
class Tenancy {
 public:
  // Takes up a new record, or one that an earlier daemon left.
  void Open(TenancyRecord& record, int64_t& cut_off, DescriptorStore& descriptor_store);

  int64_t owner() const { return record_->owner; }
  int64_t epoch() const;
  std::string client() const;  // Empty while there is no trainer.

  // `session` is a number that no other session has.
  bool IsHeldBy(int64_t session) const;

  // A new trainer, in a new epoch; and the same trainer on a new connection.
  void Admit(int64_t session, const Caller& caller);
  void Readmit(int64_t session, const Caller& caller);

  // `unmapped`: the trainer has said that it is done with the exchange buffers.
  void Leave(bool unmapped);

  // Leave, for a trainer whose TCP connection was lost. It may be alive, and come back.
  void CutOff();
  bool cut_off() const;

  // Whether an earlier trainer may still write to the exchange buffers.
  bool exposed() const;
  void ClearExposed();

  // How long there has been no trainer, or negative. After a restart, one whose process can be
  // watched is waited for as long as it lives. `ended` is set if that process is known to be over.
  Seconds Vacancy(bool& ended);

 private:
  bool ProcessHasEnded() const;

  TenancyRecord* record_ = nullptr;
  int64_t* cut_off_ = nullptr;
  DescriptorStore* descriptor_store_ = nullptr;
  mutable std::mutex mutex_;
  int64_t session_ = 0;
  std::string client_;
  UniqueFd process_;
  DescriptorStore::Ticket process_ticket_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_ATTACHMENT_H_
