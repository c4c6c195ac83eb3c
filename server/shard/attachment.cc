#include "server/shard/attachment.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "base/socket.h"

namespace offloadd {
namespace {

int64_t NowMs() {
  return std::chrono::ceil<std::chrono::milliseconds>(Clock::now().time_since_epoch()).count();
}

}  // namespace

Attachment::Attachment(ShardRecord& record, DescriptorStore& descriptor_store)
    : owner_(record.attachment.owner),
      descriptor_store_(descriptor_store),
      record_(&record.attachment),
      connection_lost_(&record.since_3.connection_lost) {
  if (record_->epoch == 0) return;
  if (record_->left_at_ms == 0) client_ = "not yet reconnected";
  auto process = descriptor_store.Claim(record_->process_id, process_ticket_);
  if (process.ok()) process_ = *std::move(process);
}

int64_t Attachment::epoch() const {
  const absl::MutexLock lock(&mutex_);
  return record_->epoch;
}

std::string Attachment::client() const {
  const absl::MutexLock lock(&mutex_);
  return client_;
}

bool Attachment::IsHeldBy(int64_t session) const {
  const absl::MutexLock lock(&mutex_);
  return session_ == session;
}

bool Attachment::ProcessHasEnded() const {
  pollfd ended = {process_.get(), POLLIN, 0};
  return poll(&ended, 1, 0) > 0;
}

void Attachment::BeginEpoch(int64_t session, const Caller& caller) {
  UniqueFd process = caller.pid > 0 ? WatchProcess(caller.pid) : UniqueFd();
  DescriptorStore::Ticket ticket =
      process.valid() ? descriptor_store_.Put(process.get()) : DescriptorStore::Ticket();
  const absl::MutexLock lock(&mutex_);
  // `exposed` is set before `shares` is overwritten, so no kill forgets an earlier trainer that can
  // still write to the slots.
  if (record_->shares != 0 && !ProcessHasEnded()) Publish(record_->exposed, 1);
  Publish(record_->epoch, record_->epoch + 1);
  Publish(record_->shares, caller.takes_descriptors ? 1 : 0);
  Publish(record_->process_id, DescriptorStore::IdOf(ticket));
  Publish(*connection_lost_, 0);
  Publish(record_->left_at_ms, 0);
  process_ = std::move(process);
  process_ticket_ = std::move(ticket);
  session_ = session;
  client_ = caller.label;
}

void Attachment::Reconnect(int64_t session, const Caller& caller) {
  const absl::MutexLock lock(&mutex_);
  Publish(*connection_lost_, 0);
  Publish(record_->left_at_ms, 0);
  session_ = session;
  client_ = caller.label;
}

void Attachment::Leave(bool unmapped) {
  const absl::MutexLock lock(&mutex_);
  if (unmapped) Publish(record_->shares, 0);
  Publish(record_->left_at_ms, NowMs());
  session_ = 0;
  client_.clear();
}

void Attachment::LoseConnection() {
  Leave(false);
  const absl::MutexLock lock(&mutex_);
  Publish(*connection_lost_, 1);
}

bool Attachment::connection_lost() const {
  const absl::MutexLock lock(&mutex_);
  return *connection_lost_ != 0;
}

bool Attachment::exposed() const {
  const absl::MutexLock lock(&mutex_);
  return record_->exposed != 0;
}

void Attachment::ClearExposed() {
  const absl::MutexLock lock(&mutex_);
  Publish(record_->exposed, 0);
}

Seconds Attachment::TimeWithoutTrainer(bool& ended) {
  const absl::MutexLock lock(&mutex_);
  if (session_ != 0) return Seconds(-1);
  ended = ProcessHasEnded();
  if (record_->left_at_ms == 0) {
    if (process_.valid() && !ended) return Seconds(-1);
    Publish(record_->left_at_ms, NowMs());
    client_.clear();
  }
  return std::chrono::milliseconds(std::max<int64_t>(NowMs() - record_->left_at_ms, 0));
}

}  // namespace offloadd
