#include "server/shard/step_log.h"

#include <algorithm>
#include <utility>

namespace offloadd {
namespace {

// The Prepare that every shard has room for: one with 1 MiB of `extra` and notes.
int64_t UsualStepBytes(int64_t tensors, int64_t segments, int64_t groups) {
  return (1 << 20) + (64 << 10) + 16 * tensors + 4 * segments + 96 * groups;
}

// Two prepares and two commits; and the request, as it arrives and as it is parsed.
int64_t MemoryForSteps(int64_t request_bytes) {
  return request_bytes / 2 * 5 + (request_bytes > kOrdinaryRequestBytes ? 2 * request_bytes : 0);
}

// The part of a Prepare that the daemon itself reads.
std::shared_ptr<const wire::Prepare> SettingsIn(const wire::Prepare& prepare) {
  auto settings = std::make_shared<wire::Prepare>();
  *settings->mutable_groups() = prepare.groups();
  settings->set_loss_scale(prepare.loss_scale());
  settings->set_max_grad_norm(prepare.max_grad_norm());
  settings->set_average_decay(prepare.average_decay());
  return settings;
}

}  // namespace

StepLog::StepLog(const ShardRoot& root)
    : record_(root.record()),
      resources_(root.resources()),
      prepares_{KeptMessage(record_.prepare_ids[0]), KeptMessage(record_.prepare_ids[1])},
      commits_{KeptMessage(record_.commit_ids[0]), KeptMessage(record_.commit_ids[1])},
      committed_{.settings = std::make_shared<wire::Prepare>()} {}

Status StepLog::Recover() {
  for (const int parity : {0, 1}) {
    RETURN_IF_ERROR(prepares_[parity].Recover(resources_));
    RETURN_IF_ERROR(commits_[parity].Recover(resources_));
  }
  wire::Prepare prepare;
  LoadLastPrepare(prepare);
  committed_.settings = SettingsIn(prepare);
  commits_[current()].Load(committed_.commit);
  if (prepared()) {
    LoadNextPrepare(prepare);
    prepared_settings_ = SettingsIn(prepare);
  }
  return {};
}

void StepLog::RecoverAdmission(const Layout& layout) {
  admitted_request_bytes_ = std::max(
      {UsualStepBytes(std::ssize(layout.tensors), std::ssize(layout.segments), layout.groups),
       prepares_[0].capacity(), prepares_[1].capacity()});
  const int64_t bytes = MemoryForSteps(admitted_request_bytes_);
  grant_ = resources_.budget.Assume(bytes, bytes);
}

// What is admitted stays so, and so a job never loses the room for a step that it has once made.
Status StepLog::Admit(int64_t request_bytes) {
  if (request_bytes <= admitted_request_bytes_) return {};
  request_bytes += request_bytes / 8;
  const int64_t more = MemoryForSteps(request_bytes) - Budget::BytesOf(grant_);
  ASSIGN_OR_RETURN(Budget::Grant grant,
                   resources_.budget.Admit(
                       more, "the step's record", [] { return Status(); }, more));
  Budget::Merge(grant_, std::move(grant));
  admitted_request_bytes_ = request_bytes;
  return {};
}

Status StepLog::MakeRoomForSteps(const Layout& layout, const wire::Add& add) {
  const int64_t tensors = std::ssize(layout.tensors) + add.tensors_size();
  const int64_t segments = std::ssize(layout.segments) + add.segments_size();
  int64_t groups = layout.groups;
  for (const wire::Tensor& tensor : add.tensors()) {
    groups = std::max<int64_t>(groups, tensor.group() + 1);
  }
  RETURN_IF_ERROR(Admit(UsualStepBytes(tensors, segments, groups)));
  // A commit must not fail: by the time it arrives, other ranks may have gone ahead.
  for (KeptMessage& commit : commits_) RETURN_IF_ERROR(commit.MakeRoom(tensors + 64, resources_));
  for (KeptMessage& prepare : prepares_) RETURN_IF_ERROR(prepare.MakeRoom(0, resources_));
  return {};
}

Status StepLog::CheckIsNext(const wire::Prepare& prepare) const {
  if (prepare.sequence() == sequence() + 1) return {};
  return OutOfOrder("step ", prepare.sequence(), " cannot follow step ", sequence());
}

Status StepLog::Prepare(const wire::Prepare& prepare, const Layout& layout) {
  RETURN_IF_ERROR(CheckPrepare(prepare, layout.groups));
  KeptMessage& message = prepares_[next()];
  const auto bytes = static_cast<int64_t>(prepare.ByteSizeLong());
  RETURN_IF_ERROR(Admit(bytes));
  RETURN_IF_ERROR(message.MakeRoom(bytes, resources_));
  // The step counts as prepared only while its message is whole.
  CancelPrepare();
  RETURN_IF_ERROR(message.Store(prepare, resources_));
  Publish(record_.prepared, prepare.sequence());
  prepared_settings_ = SettingsIn(prepare);
  return {};
}

bool StepLog::IsRepeat(const wire::Commit& commit) const {
  return commit.sequence() == sequence() && sequence() > 0;
}

Status StepLog::CheckPrepared(const wire::Commit& commit) const {
  if (commit.sequence() == sequence() + 1 && prepared()) return {};
  return OutOfOrder("step ", commit.sequence(), " was not prepared");
}

Status StepLog::Commit(const wire::Commit& commit, const Layout& layout) {
  const int64_t before = current();
  const int64_t after = next();
  RETURN_IF_ERROR(commits_[after].Store(commit, resources_));
  committed_.commit = commit;
  committed_.settings = prepared_settings_;
  for (int64_t t = 0; t < std::ssize(layout.tensors); ++t) {
    int64_t* steps = layout.tensors[t].steps;
    steps[after] = steps[before] + (committed_.Updates(t) ? 1 : 0);
  }
  record_.steps[after] = record_.steps[before] + (commit.skip() ? 0 : 1);
  record_.skipped_steps[after] = record_.skipped_steps[before] + (commit.skip() ? 1 : 0);
  record_.used_extents[after] = std::ssize(layout.extents);
  // This store is the commit. Before it, nothing above is read, and a repeat writes the same again.
  Publish(record_.sequence, commit.sequence());
  return {};
}

Status StepLog::MakeRoomForRestore(int64_t settings_bytes) {
  RETURN_IF_ERROR(Admit(settings_bytes));
  RETURN_IF_ERROR(prepares_[current()].MakeRoom(settings_bytes, resources_));
  return commits_[current()].MakeRoom(0, resources_);
}

Status StepLog::Restore(const wire::Restore& restore, const Layout& layout) {
  CancelPrepare();
  committed_ = {.settings = SettingsIn(restore.settings())};
  RETURN_IF_ERROR(prepares_[current()].Store(restore.settings(), resources_));
  RETURN_IF_ERROR(commits_[current()].Store(committed_.commit, resources_));
  for (int t = 0; t < restore.tensor_steps_size(); ++t) {
    layout.tensors[t].steps[current()] = restore.tensor_steps(t);
  }
  record_.steps[current()] = restore.steps();
  record_.skipped_steps[current()] = restore.skipped_steps();
  record_.used_extents[current()] = std::ssize(layout.extents);
  record_.since_3.left_cleanly = 0;
  return {};
}

void StepLog::Report(wire::ShardProgress& progress) const {
  progress.set_sequence(sequence());
  progress.set_steps(steps());
  progress.set_skipped_steps(skipped_steps());
  progress.set_grad_norm(committed_.commit.grad_norm());
  progress.set_left_cleanly(record_.since_3.left_cleanly == sequence() + 1);
}

}  // namespace offloadd
