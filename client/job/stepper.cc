#include "client/job/stepper.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "base/text.h"

namespace offloadd {
namespace {

// Adds its lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& total) : total_(total) {}
  ~Stopwatch() { total_ += SecondsSince(start_); }

 private:
  double& total_;
  const Clock::time_point start_ = Clock::now();
};

uint64_t HashOfSettings(const wire::Prepare& settings, uint64_t history) {
  std::string bytes = absl::StrCat(std::bit_cast<uint64_t>(settings.loss_scale()), " ",
                                   std::bit_cast<uint64_t>(settings.max_grad_norm()), " ", history);
  for (const wire::Group& group : settings.groups()) group.AppendToString(&bytes);
  return std::hash<std::string>()(bytes);
}

offload_step_result ResultOf(int64_t steps, double norm) {
  return {.number = steps, .skipped = std::isfinite(norm) ? 0 : 1, .grad_norm = norm};
}

}  // namespace

Stepper::Stepper(JobContext& context, RankExchange& exchange, const JobOptions& options,
                 const Distribution& distribution, Pipeline& pipeline, const TensorTable& tensors,
                 EditTracker& edits, StepGuess& guess)
    : context_(context),
      exchange_(exchange),
      options_(options),
      distribution_(distribution),
      sender_(pipeline.sender()),
      receiver_(pipeline.receiver()),
      tensors_(tensors),
      plan_(tensors.plan()),
      edits_(edits),
      guess_(guess) {
  settings_.set_loss_scale(1);
}

Status Stepper::Expect(const GivenStep& options) {
  RETURN_IF_ERROR(options.status());
  if (sender_.in_pass()) return {};  // It is too late, and only a guess.
  RETURN_IF_ERROR(Synchronize());
  const Stopwatch watch(send_seconds_);
  return guess_.Announce(options->prepare);
}

Status Stepper::Send(int64_t tensor, const void* grad, DType dtype, Stream stream) {
  ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(tensor));
  const TensorSpec& spec = plan_.tensor(index);
  if (dtype != spec.dtype() && dtype != spec.slot_dtype()) {
    return Invalid("tensor ", Quoted(spec.name()), " takes ", NameOf(spec.slot_dtype()),
                   " gradients, not ", NameOf(dtype),
                   dtype == DType::kFloat32 ? ": set its grad_dtype to float32" : "");
  }
  RETURN_IF_ERROR(tensors_.CheckArray(spec, "gradient", grad, dtype));
  RETURN_IF_ERROR(Synchronize());
  const Stopwatch watch(send_seconds_);
  const auto span = context_.TrainerSpan("send", index);
  if (expects_last_settings_ && !guess_.has_announced() && !sender_.in_pass()) {
    RETURN_IF_ERROR(guess_.Announce(settings_));
  }
  return sender_.Send(index, grad, dtype, stream);
}

Status Stepper::EndPass() {
  RETURN_IF_ERROR(Synchronize());
  const Stopwatch watch(send_seconds_);
  const auto span = context_.TrainerSpan("end pass");
  return sender_.EndPass();
}

Status Stepper::Discard(int64_t tensor) {
  if (tensor == OFFLOAD_ALL) return sender_.Discard(0, plan_.tensor_count());
  ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(tensor));
  return sender_.Discard(index, index + 1);
}

Status Stepper::Step(GivenStep options) {
  RETURN_IF_ERROR(Synchronize());
  const Clock::time_point start = Clock::now();
  const auto span = context_.TrainerSpan("step", sequence_ + 1);
  if (options.ok()) options->prepare.set_average_decay(options_.average_decay.value_or(0));
  auto agreed = AgreeOnGradients(options);
  edits_.ForgetSkips();  // A step may be refused before its scan.
  const GradientSummary summary = agreed.ok() ? *std::move(agreed) : SummaryOf(agreed.status());
  const double unscale = options.ok() ? UnscaleOf(options->prepare, plan_) : 1;
  ASSIGN_OR_RETURN(const double norm,
                   VoteOnNorm(context_, exchange_, plan_, summary, unscale, sequence_ == 0));

  // Other ranks may have committed by now, so this one cannot go on after any failure.
  const double waited = last_step_.wait_seconds + send_seconds_ + SecondsSince(start);
  const auto reply = Commit(++sequence_, options->prepare, summary.sent, norm, waited);
  RETURN_IF_ERROR(Fatal(reply.status()));
  last_step_ = ResultOf(reply->steps(), norm);
  last_step_.early = reply->early();
  settings_ = std::move(options->prepare);
  edits_.StepCommitted();
  guess_.StepCommitted(norm);
  sender_.StepCommitted();
  receiver_.Start(last_step_.skipped != 0 ? Flags(summary.sent.size(), 0) : summary.sent);
  last_step_.send_seconds = std::exchange(send_seconds_, 0) + SecondsSince(start);
  context_.trace().Flush();
  return {};
}

Status Stepper::RefuseStep(const Status& why, bool data_ranks_know) {
  if (!data_ranks_know) return Step(why);
  return VoteOnNorm(context_, exchange_, plan_, SummaryOf(why), 1, false).status();
}

GradientSummary Stepper::SummaryOf(const Status& failure) const {
  return {.status = failure, .sum_squares = std::vector<double>(plan_.tensor_count())};
}

// All that the data-parallel ranks do before the model-parallel vote. After it, a shard needs only
// the norm to finish the step, whatever becomes of its trainer.
StatusOr<GradientSummary> Stepper::AgreeOnGradients(const GivenStep& options) {
  RETURN_IF_ERROR(sender_.Flush());
  const Status scanned = options.ok() ? edits_.Scan(options->stream) : Status();
  ASSIGN_OR_RETURN(GradientSummary summary,
                   scanned.ok() ? PrepareAndVote(options) : PrepareAndVote(scanned));
  RETURN_IF_ERROR(summary.status);
  if (AnySet(summary.late)) {
    RETURN_IF_ERROR(sender_.SendLate(summary.late));
    ASSIGN_OR_RETURN(summary, PrepareAndVote(options));
    RETURN_IF_ERROR(summary.status);
  }
  if (AnySet(summary.edited)) {
    RETURN_IF_ERROR(exchange_.Agree(context_.data(), edits_.Merge(summary.edited)));
  }
  return summary;
}

// A rank that has failed still votes, so that the others hear of it.
StatusOr<GradientSummary> Stepper::PrepareAndVote(const GivenStep& options) {
  GradientSummary mine = SummaryOf(options.status());
  mine.sent = sender_.sent();
  mine.edited = edits_.Unmerged();
  mine.late = sender_.LateBuckets();
  if (options.ok()) mine.status = Prepare(*options, mine);
  const auto span = context_.TrainerSpan("vote");
  return VoteOnGradients(context_, exchange_, distribution_, std::move(mine));
}

// Stores the step's settings with the daemon, which replies with the sums of squares.
Status Stepper::Prepare(const StepOptions& options, GradientSummary& mine) {
  const auto span = context_.TrainerSpan("last buckets and prepare");
  RETURN_IF_ERROR(CheckPrepare(options.prepare, plan_.group_count()));
  RETURN_IF_ERROR(CheckBetas(options.prepare, options_.rule()));
  RETURN_IF_ERROR(edits_.CheckNotOverwritten());
  mine.settings = HashOfSettings(options.prepare, sender_.history());
  wire::Request request;
  wire::Prepare& prepare = *request.mutable_prepare();
  prepare = options.prepare;
  prepare.set_sequence(sequence_ + 1);
  prepare.set_sent(mine.sent);
  AddOwnSettings(prepare);
  ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
  if (reply.sum_squares_size() != plan_.segment_count()) {
    return Error(absl::StatusCode::kInternal, "the daemon sent ", reply.sum_squares_size(),
                 " sums of squares for ", plan_.segment_count(), " segments");
  }
  for (const Piece& piece : plan_.pieces()) {
    if (piece.segment < 0) continue;
    mine.sum_squares[piece.tensor] += reply.sum_squares(static_cast<int>(piece.segment));
  }
  if (options.overflowed && !mine.sum_squares.empty()) mine.sum_squares[0] += INFINITY;
  return {};
}

void Stepper::AddOwnSettings(wire::Prepare& settings) const {
  edits_.RecordIn(settings);
  sender_.RecordIn(settings);
}

StatusOr<wire::Reply> Stepper::Commit(int64_t sequence, const wire::Prepare& settings, Flags sent,
                                      double norm, double waited_seconds) const {
  wire::Request request;
  const auto span = context_.TrainerSpan("commit");
  wire::Commit& commit = *request.mutable_commit();
  commit.set_epoch(context_.transport().epoch());
  commit.set_sequence(sequence);
  commit.set_grad_norm(norm);
  commit.set_skip(!std::isfinite(norm));
  commit.set_unscale(UnscaleOf(settings, plan_));
  commit.set_waited_seconds(waited_seconds);
  if (!commit.skip()) {
    commit.set_scale(ScaleOf(settings, plan_, norm));
    commit.set_updated(std::move(sent));
  }
  return context_.Call(request);
}

Status Stepper::ContinueFrom(wire::ShardProgress shard) {
  sequence_ = shard.sequence();
  settings_ = std::move(*shard.mutable_last());
  last_step_ = ResultOf(shard.steps(), shard.grad_norm());
  edits_.Restore(settings_);
  sender_.Restore(settings_);
  sender_.set_deliveries(shard.deliveries());
  receiver_.Start(Flags(plan_.tensor_count(), 1), /*ready=*/true);
  return Fatal(receiver_.Drain());
}

Status Stepper::Wait(int64_t tensor, Stream stream) {
  ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(tensor));
  const Stopwatch watch(last_step_.wait_seconds);
  const auto span = context_.TrainerSpan("wait", index);
  return receiver_.Wait(index, stream);
}

Status Stepper::Await(int64_t tensor) {
  ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(tensor));
  const Stopwatch watch(last_step_.wait_seconds);
  const auto span = context_.TrainerSpan("wait", index);
  return receiver_.Await(index);
}

Status Stepper::Synchronize() {
  const Stopwatch watch(last_step_.wait_seconds);
  return receiver_.Drain();
}

StatusOr<int64_t> Stepper::Count(const wire::Count& count) {
  RETURN_IF_ERROR(receiver_.Drain());
  wire::Request request;
  *request.mutable_count() = count;
  if (count.tensor() != OFFLOAD_ALL) {
    ASSIGN_OR_RETURN(const int64_t index, tensors_.IndexOf(count.tensor()));
    request.mutable_count()->set_tensor(index);
  }
  ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
  if (count.tensor() == OFFLOAD_ALL) last_step_.number = reply.steps();
  return reply.steps();
}

offload_step_result Stepper::last_step() const {
  offload_step_result result = last_step_;
  result.update_seconds = receiver_.update_seconds();
  return result;
}

}  // namespace offloadd
