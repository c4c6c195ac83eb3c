// A job's steps: send, prepare, vote, commit, wait.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "client/job/job.h"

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

uint64_t HashOfSettings(const StepOptions& options, uint64_t history) {
  std::string bytes;
  for (const wire::Group& group : options.prepare.groups()) group.AppendToString(&bytes);
  AppendBytes(bytes, options.prepare.loss_scale());
  AppendBytes(bytes, options.prepare.max_grad_norm());
  AppendBytes(bytes, history);
  return std::hash<std::string>()(bytes);
}

bool Any(const Flags& flags) { return flags.find('\1') != Flags::npos; }

}  // namespace

Status Job::Send(int64_t tensor, const void* grad, DType dtype, Stream stream) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  const TensorSpec& spec = plan_.tensor(tensor);
  if (dtype != spec.dtype() && dtype != spec.slot_dtype()) {
    return Invalid("tensor ", Quoted(spec.name()), " takes ", NameOf(spec.slot_dtype()),
                   " gradients, not ", NameOf(dtype),
                   dtype == DType::kFloat32 ? ": set its grad_dtype to float32" : "");
  }
  RETURN_IF_ERROR(CheckArray(spec, "gradient", grad, dtype));
  RETURN_IF_ERROR(Synchronize());
  const Stopwatch watch(send_seconds_);
  const auto span = rig_->TrainerSpan("send", tensor);
  return outbound_.Send(tensor, grad, dtype, stream);
}

Status Job::EndPass() {
  RETURN_IF_ERROR(Synchronize());
  const Stopwatch watch(send_seconds_);
  const auto span = rig_->TrainerSpan("end pass");
  return outbound_.EndPass();
}

Status Job::Discard(int64_t tensor) {
  if (tensor == OFFLOAD_ALL) return outbound_.Discard(0, plan_.tensor_count());
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  return outbound_.Discard(tensor, tensor + 1);
}

StatusOr<Ballot> Job::PrepareAndVote(const StatusOr<StepOptions>& options) {
  Ballot mine = {.status = options.status(),
                 .sum_squares = std::vector<double>(plan_.tensor_count()),
                 .sent = outbound_.sent(),
                 .edited = edited_,
                 .late = outbound_.LateBuckets()};
  for (size_t t = 0; t < edited_.size(); ++t)
    mine.edited[t] = static_cast<char>(edited_[t] | master_written_[t]);
  const auto prepare = [&]() -> Status {
    const auto span = rig_->TrainerSpan("last buckets and prepare");
    RETURN_IF_ERROR(CheckPrepare(options->prepare, plan_.group_count()));
    RETURN_IF_ERROR(CheckEdits());
    mine.settings = HashOfSettings(*options, outbound_.history());
    wire::Request request;
    *request.mutable_prepare() = options->prepare;
    request.mutable_prepare()->set_sequence(sequence_ + 1);
    request.mutable_prepare()->set_sent(mine.sent);
    Complete(*request.mutable_prepare());
    ASSIGN_OR_RETURN(const wire::Reply reply, rig_->Call(request));
    if (reply.sum_squares_size() != plan_.segment_count())
      return absl::InternalError("a short reply");
    for (const Piece& piece : plan_.pieces()) {
      if (piece.segment < 0) continue;
      mine.sum_squares[piece.tensor] += reply.sum_squares(static_cast<int>(piece.segment));
    }
    if (options->overflowed && !mine.sum_squares.empty()) mine.sum_squares[0] += INFINITY;
    return {};
  };
  if (mine.status.ok()) mine.status = prepare();
  const auto span = rig_->TrainerSpan("vote");
  return VoteOnGradients(*rig_, council_, std::move(mine));
}

void Job::Complete(wire::Prepare& settings) const {
  settings.clear_edited_tensors();
  for (int64_t t = 0; t < std::ssize(ever_edited_); ++t) {
    if (ever_edited_[t] != 0) settings.add_edited_tensors(t);
  }
  settings.clear_bucket_order();
  if (rig_->lockstep()) {
    settings.mutable_bucket_order()->Add(outbound_.order().begin(), outbound_.order().end());
  }
}

// All that the data-parallel ranks do before the model-parallel vote. After it, a shard needs only
// the norm to finish the step, whatever becomes of its trainer.
StatusOr<Ballot> Job::Poll(const StatusOr<StepOptions>& options) {
  RETURN_IF_ERROR(outbound_.Flush());
  const Status scanned = options.ok() ? ScanForEdits(options->stream) : Status();
  ASSIGN_OR_RETURN(Ballot ballot, scanned.ok() ? PrepareAndVote(options) : PrepareAndVote(scanned));
  RETURN_IF_ERROR(ballot.status);
  if (Any(ballot.late)) {
    RETURN_IF_ERROR(outbound_.SendLate(ballot.late));
    ASSIGN_OR_RETURN(ballot, PrepareAndVote(options));
    RETURN_IF_ERROR(ballot.status);
  }
  if (Any(ballot.edited)) {
    RETURN_IF_ERROR(council_.Agree(rig_->data(), Fatal(MergeEdits(ballot.edited))));
  }
  return ballot;
}

Ballot Job::BallotOf(const Status& failure) const {
  return {.status = failure, .sum_squares = std::vector<double>(plan_.tensor_count())};
}

Status Job::RefuseStep(const Status& why, bool data_ranks_know) {
  if (!data_ranks_know) return Step(why);
  return VoteOnNorm(*rig_, council_, plan_, BallotOf(why), 1, false).status();
}

Status Job::Step(StatusOr<StepOptions> options) {
  RETURN_IF_ERROR(Synchronize());
  const Clock::time_point start = Clock::now();
  const auto span = rig_->TrainerSpan("step", sequence_ + 1);
  auto polled = Poll(options);
  watch_.ForgetSkips();  // A step may be refused before its scan.
  const Ballot ballot = polled.ok() ? *std::move(polled) : BallotOf(polled.status());
  const double unscale =
      1 / ((options.ok() ? options->prepare.loss_scale() : 1) * rig_->buckets().size());
  ASSIGN_OR_RETURN(const double norm,
                   VoteOnNorm(*rig_, council_, plan_, ballot, unscale, sequence_ == 0));

  // Other ranks may have committed by now, so this one cannot go on after any failure.
  const auto reply = Commit(options->prepare, ballot.sent, norm);
  RETURN_IF_ERROR(Fatal(reply.status()));
  const bool skipped = !std::isfinite(norm);
  last_step_ = {.number = reply->steps(), .skipped = skipped ? 1 : 0, .grad_norm = norm};
  settings_ = std::move(options->prepare);
  has_stepped_ = true;
  just_resumed_ = false;
  outbound_.StepCommitted();
  inbound_.Start(skipped ? Flags(ballot.sent.size(), 0) : ballot.sent);
  last_step_.send_seconds = std::exchange(send_seconds_, 0) + SecondsSince(start);
  rig_->trace().Flush();
  return {};
}

StatusOr<wire::Reply> Job::Commit(const wire::Prepare& settings, Flags sent, double norm) {
  wire::Request request;
  const auto span = rig_->TrainerSpan("commit");
  wire::Commit& commit = *request.mutable_commit();
  commit.set_epoch(rig_->transport().epoch());
  commit.set_sequence(++sequence_);
  commit.set_grad_norm(norm);
  commit.set_skip(!std::isfinite(norm));
  commit.set_unscale(1 / (settings.loss_scale() * rig_->buckets().size()));
  if (!commit.skip()) {
    // The formula of torch.nn.utils.clip_grad_norm_.
    const double most = settings.max_grad_norm();
    const double clip = most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1;
    commit.set_scale(commit.unscale() * clip);
    commit.set_updated(std::move(sent));
  }
  return rig_->Call(request);
}

Status Job::Wait(int64_t tensor, Stream stream) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  const Stopwatch watch(last_step_.wait_seconds);
  const auto span = rig_->TrainerSpan("wait", tensor);
  return inbound_.Wait(tensor, stream);
}

Status Job::Await(int64_t tensor) {
  ASSIGN_OR_RETURN(tensor, IndexOf(tensor));
  const Stopwatch watch(last_step_.wait_seconds);
  const auto span = rig_->TrainerSpan("wait", tensor);
  return inbound_.Await(tensor);
}

Status Job::Synchronize() {
  const Stopwatch watch(last_step_.wait_seconds);
  return inbound_.Drain();
}

offload_step_result Job::last_step() const {
  offload_step_result result = last_step_;
  result.update_seconds = inbound_.update_seconds();
  return result;
}

}  // namespace offloadd
