#include "server/shard/attachment.h"

#include <poll.h>

#include "base/socket.h"

namespace offloadd {
namespace {

int64_t NowMs() {
  return std::chrono::ceil<std::chrono::milliseconds>(Clock::now().time_since_epoch()).count();
}

}  // namespace

void Tenancy::Open(TenancyRecord& record, int64_t& cut_off, DescriptorStore& descriptor_store) {
  cut_off_ = &cut_off;
  record_ = &record;
  descriptor_store_ = &descriptor_store;
  if (record.epoch == 0) return;
  if (record.left_at_ms == 0) client_ = "not yet reconnected";
  auto process = descriptor_store.Claim(record.process_id, process_ticket_);
  if (process.ok()) process_ = *std::move(process);
}

int64_t Tenancy::epoch() const {
  const std::lock_guard lock(mutex_);
  return record_->epoch;
}

std::string Tenancy::client() const {
  const std::lock_guard lock(mutex_);
  return client_;
}

bool Tenancy::IsHeldBy(int64_t session) const {
  const std::lock_guard lock(mutex_);
  return session_ == session;
}

bool Tenancy::ProcessHasEnded() const {
  pollfd ended = {process_.get(), POLLIN, 0};
  return poll(&ended, 1, 0) > 0;
}

void Tenancy::Admit(int64_t session, const Caller& caller) {
  UniqueFd process = caller.pid > 0 ? WatchProcess(caller.pid) : UniqueFd();
  DescriptorStore::Ticket ticket =
      process.valid() ? descriptor_store_->Put(process.get()) : DescriptorStore::Ticket();
  const std::lock_guard lock(mutex_);
  if (record_->shares != 0 && !ProcessHasEnded()) Publish(record_->exposed, 1);
  Publish(record_->epoch, record_->epoch + 1);
  Publish(record_->shares, caller.takes_descriptors ? 1 : 0);
  Publish(record_->process_id, DescriptorStore::IdOf(ticket));
  Publish(*cut_off_, 0);
  Publish(record_->left_at_ms, 0);
  process_ = std::move(process);
  process_ticket_ = std::move(ticket);
  session_ = session;
  client_ = caller.label;
}

void Tenancy::Readmit(int64_t session, const Caller& caller) {
  const std::lock_guard lock(mutex_);
  Publish(*cut_off_, 0);
  Publish(record_->left_at_ms, 0);
  session_ = session;
  client_ = caller.label;
}

void Tenancy::Leave(bool unmapped) {
  const std::lock_guard lock(mutex_);
  if (unmapped) Publish(record_->shares, 0);
  Publish(record_->left_at_ms, NowMs());
  session_ = 0;
  client_.clear();
}

void Tenancy::CutOff() {
  Leave(false);
  const std::lock_guard lock(mutex_);
  Publish(*cut_off_, 1);
}

bool Tenancy::cut_off() const {
  const std::lock_guard lock(mutex_);
  return *cut_off_ != 0;
}

bool Tenancy::exposed() const {
  const std::lock_guard lock(mutex_);
  return record_->exposed != 0;
}

void Tenancy::ClearExposed() {
  const std::lock_guard lock(mutex_);
  Publish(record_->exposed, 0);
}

Seconds Tenancy::Vacancy(bool& ended) {
  const std::lock_guard lock(mutex_);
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
