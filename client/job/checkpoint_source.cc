#include "client/job/checkpoint_source.h"

#include <numeric>
#include <set>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "client/job/tensor_pairing.h"
#include "client/job/write_batch.h"

namespace offloadd {

CheckpointSource::CheckpointSource(JobContext& context, std::string folder, CheckpointReader reader,
                                   std::vector<int64_t> saved_index)
    : context_(context),
      folder_(std::move(folder)),
      reader_(std::move(reader)),
      saved_index_(std::move(saved_index)) {}

StatusOr<CheckpointSource> CheckpointSource::Open(JobContext& context, const std::string& folder,
                                                  const UpdateRule& rule,
                                                  std::span<const TensorSpec> tensors) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  const std::string source = "the checkpoint in " + Quoted(folder);
  const std::vector<Stage>& stages = reader.manifest().stages;
  if (std::ssize(stages) != context.model().size()) {
    return Invalid(source, " was saved by ", stages.size(), " model-parallel ranks, not ",
                   context.model().size());
  }
  const Stage& stage = stages[context.model().rank()];
  RETURN_IF_ERROR(CheckSameRule(rule, static_cast<int64_t>(stage.rule->algorithm), source));
  RETURN_IF_ERROR(CheckBetas(stage.settings, rule));
  ASSIGN_OR_RETURN(auto index,
                   PairWithSavedTensors(tensors, stage.tensors, source, &stage.tensor_steps));
  RETURN_IF_ERROR(reader.SelectStage(context.model().rank()));
  return CheckpointSource(context, folder, std::move(reader), std::move(index));
}

StatusOr<wire::Restore> CheckpointSource::ReadRestore() {
  wire::Restore restore;
  restore.set_steps(reader_.manifest().steps);
  restore.set_skipped_steps(reader_.manifest().skipped_steps);
  wire::Prepare& settings = *restore.mutable_settings();
  settings = stage().settings;
  ASSIGN_OR_RETURN(*settings.mutable_extra(),
                   reader_.ReadExtra(context_.data().rank() % std::ssize(stage().ranks)));
  const std::set<int64_t> edited(settings.edited_tensors().begin(),
                                 settings.edited_tensors().end());
  settings.clear_edited_tensors();
  for (int64_t tensor = 0; tensor < std::ssize(saved_index_); ++tensor) {
    if (edited.contains(saved_index_[tensor])) settings.add_edited_tensors(tensor);
    restore.add_tensor_steps(stage().tensor_steps[saved_index_[tensor]]);
  }
  return restore;
}

Status CheckpointSource::Verify(int64_t tensor, int64_t offset, int64_t count) {
  RETURN_IF_ERROR(context_.CheckCancelled());
  return reader_.Verify(saved_index_[tensor], planes(), offset, count);
}

Status CheckpointSource::VerifyTensor(int64_t tensor, int64_t count) {
  return Verify(tensor, 0, count);
}

Status CheckpointSource::VerifyShare(const Plan& plan) {
  for (int64_t tensor = 0; tensor < plan.tensor_count(); ++tensor) {
    const int64_t first = plan.tensor(tensor).first_element();
    ASSIGN_OR_RETURN(const Selection selection, plan.tensor(tensor).selection());
    RETURN_IF_ERROR(ForEachWriteRange(plan, tensor, [&](const WriteRange& range) {
      return selection.TryEachRun(
          first + range.element, range.count,
          [&](int64_t /*done*/, int64_t place, int64_t n) { return Verify(tensor, place, n); });
    }));
  }
  return {};
}

// By now the state is partly overwritten, so a read that fails is worth another try.
Status CheckpointSource::ReadWithRetries(int64_t tensor, int state, int64_t offset, int64_t count,
                                         char* to) {
  constexpr int kTries = 3;
  for (int tries = 1;; ++tries) {
    Status status = reader_.ReadState(saved_index_[tensor], state, offset, count, to);
    if (status.ok() || tries == kTries) return status;
  }
}

Status CheckpointSource::CopyToDaemon(const Plan& plan, const UpdateRule& rule) {
  // Writing the master sets the average, and exp_avg may be measured by exp_avg_sq.
  const UpdateRule& saved = *stage().rule;
  std::vector<int> states(RuleOf(rule.algorithm).states.size());
  std::iota(states.rbegin(), states.rend(), 0);
  if (saved.averaged && rule.averaged) states.push_back(saved.states.size() - 1);
  if (saved.averaged != rule.averaged && context_.is_first_rank()) {
    Log("warning: the checkpoint in ", Quoted(folder_),
        saved.averaged
            ? " has a moving average, which is left out since the optimizer has no average_decay"
            : " has no moving average, so that starts from its master weights");
  }
  WriteBatch batch(context_);
  for (int64_t tensor = 0; tensor < plan.tensor_count(); ++tensor) {
    const int64_t first = plan.tensor(tensor).first_element();
    ASSIGN_OR_RETURN(const Selection selection, plan.tensor(tensor).selection());
    const auto copy = [&](const WriteRange& range) -> Status {
      for (const int state : states) {
        ASSIGN_OR_RETURN(char* to, batch.Add(range, StateAt(saved, state), DType::kFloat32));
        const auto read = [&](int64_t done, int64_t place, int64_t count) {
          return ReadWithRetries(tensor, state, place, count, to + done * sizeof(float));
        };
        RETURN_IF_ERROR(selection.TryEachRun(first + range.element, range.count, read));
      }
      return {};
    };
    RETURN_IF_ERROR(ForEachWriteRange(plan, tensor, copy));
  }
  return batch.Flush();
}

}  // namespace offloadd
