#include "client/job/resumer.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "client/job/tensor_pairing.h"

namespace offloadd {

void Resumer::Report(const std::string& line) const {
  if (!context_.is_first_rank()) return;
  Log(options_.name.empty() ? "the job" : "job " + Quoted(options_.name), " ", line);
}

Status Resumer::Resume(GivenTensors tensors) {
  RETURN_IF_ERROR(exchange_.AgreeAll(tensors_.Check(tensors)));
  RETURN_IF_ERROR(exchange_.AgreeAll(CheckAgainstRunning(*tensors)));
  ASSIGN_OR_RETURN(LiveState live, FindLiveState());
  ASSIGN_OR_RETURN(const peer::FoundCheckpoint checkpoint, FindCheckpoint());
  ASSIGN_OR_RETURN(wire::ShardProgress shard, TakeOver(live, *tensors));
  if (live.usable()) {
    RETURN_IF_ERROR(ContinueLive(*std::move(tensors), std::move(shard)));
    RETURN_IF_ERROR(FinishLoad(live.unfinished_load));
  } else {
    RETURN_IF_ERROR(StartOver(*std::move(tensors), live, checkpoint));
  }
  RETURN_IF_ERROR(LoadIfNewer(live, checkpoint));
  if (loader_.source() != OFFLOAD_FRESH) edits_.Resumed(stepper_.last_step().number);
  return {};
}

// A script that could not take the job over must not fence out the trainer that is running it.
Status Resumer::CheckAgainstRunning(const Tensors& tensors) const {
  if (!options_.attach) return {};
  ASSIGN_OR_RETURN(const Address address, connector_.FindDaemon());
  auto reader = connector_.ReadNamedShard(address);
  if (!reader.ok() || !reader->progress().has_trainer() || !reader->progress().has_state()) {
    return {};
  }
  const std::string source = "the running job " + Quoted(options_.name);
  const wire::Open& made = reader->progress().open();
  if (made.world_size() != context_.data().size() ||
      made.model_parallel_size() != context_.model().size()) {
    return Invalid(source, " has ", made.world_size(), " data-parallel and ",
                   made.model_parallel_size(), " model-parallel ranks");
  }
  RETURN_IF_ERROR(CheckSameState(options_.rule(), made, source));
  wire::Add all;
  std::vector<int64_t> steps;
  if (!reader->Describe(all, steps).ok()) return {};
  const std::vector<wire::Tensor> stored(all.tensors().begin(), all.tensors().end());
  return PairWithSavedTensors(tensors, stored, source, nullptr).status();
}

// Each rank fences its own shard before it reports, so once all have, no shard can move on.
StatusOr<LiveState> Resumer::FindLiveState() {
  if (!options_.attach) return LiveState();
  attached_ = true;
  ASSIGN_OR_RETURN(wire::Reply mine, connector_.Attach());
  // These two are long, and the other ranks need only know whether the step was prepared.
  if (mine.has_progress()) mine.mutable_progress()->clear_updated();
  if (mine.progress().has_prepared()) mine.mutable_progress()->mutable_prepared()->Clear();
  ASSIGN_OR_RETURN(const auto replies, exchange_.GatherAll(mine));
  return LiveState::Of(replies);
}

// Only the first rank looks, so that all take the same one.
StatusOr<peer::FoundCheckpoint> Resumer::FindCheckpoint() {
  peer::FoundCheckpoint found;
  if (options_.resume_folder.empty()) return found;
  const auto look = [&]() -> Status {
    ASSIGN_OR_RETURN(const std::string folder,
                     CheckpointReader::FindNewest(options_.resume_folder));
    if (folder.empty()) return {};
    ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::Open(folder));
    found.set_folder(folder);
    found.set_steps(reader.manifest().steps);
    return {};
  };
  RETURN_IF_ERROR(exchange_.AgreeAll(context_.is_first_rank() ? look() : Status()));
  ASSIGN_OR_RETURN(const auto all, exchange_.GatherAll(found));
  return all[0][0];
}

StatusOr<wire::ShardProgress> Resumer::TakeOver(LiveState& live, const Tensors& tensors) {
  if (live.usable() && !live.unfinished_load.empty()) {
    Status whole = loader_.VerifyWhole(live.unfinished_load, tensors);
    if (!whole.ok() && !IsRefusal(whole)) return whole;
    if (!whole.ok()) {
      live.flaw = absl::StrCat("its last trainer died in a load, which cannot be made again (",
                               whole.message(), ")");
    }
  }
  if (!live.usable()) return wire::ShardProgress();
  const Status mended =
      exchange_.AgreeAll(live.abandons_load ? Fatal(loader_.AbandonLoad()) : FinishVotedStep(live));
  auto shard = mended.ok() ? loader_.RefillSlots(/*take_over=*/true) : mended;
  if (absl::IsDataLoss(shard.status())) live.flaw = std::string(shard.status().message());
  if (!live.usable()) return wire::ShardProgress();
  return shard;
}

// Nobody commits before all have voted, so a shard that lags still has its gradients and settings.
Status Resumer::FinishVotedStep(const LiveState& live) {
  if (!live.lagging) return {};
  const wire::ShardProgress mine = context_.transport().session().open_reply().progress();
  const bool lags = mine.sequence() < live.newest.sequence();
  Flags sent = lags ? mine.prepared().sent() : mine.updated();
  ASSIGN_OR_RETURN(const auto all, exchange_.GatherStrings(context_.data(), sent));
  if (!lags) return {};
  Log("rank ", context_.data().rank(), " finishes the step that its last trainer had voted on");
  for (const Flags& theirs : all) JoinFlags(sent, theirs);
  return Fatal(
      stepper_
          .Commit(mine.sequence() + 1, mine.prepared(), std::move(sent), live.newest.grad_norm())
          .status());
}

Status Resumer::ContinueLive(Tensors tensors, wire::ShardProgress shard) {
  const std::string source = "the live state of job " + Quoted(options_.name);
  RETURN_IF_ERROR(exchange_.AgreeAll(CheckSameState(options_.rule(), shard.open(), source)));
  connector_.set_job_id(shard.open().job_id());
  left_cleanly_ = shard.left_cleanly();
  if (shard.merged()) {
    Log("warning: the weights of rank ", context_.data().rank(),
        " already have some or all of the changes that the script made to them after step ",
        shard.steps());
  }
  RETURN_IF_ERROR(
      exchange_.Agree(context_.model(), tensors_.Adopt(std::move(tensors), shard, source)));
  if (options_.accumulate) {
    wire::Request request;
    request.mutable_reserve();
    RETURN_IF_ERROR(exchange_.AgreeAll(context_.Call(request).status()));
  }
  RETURN_IF_ERROR(context_.FollowCaller(options_.stream));
  loader_.set_source(OFFLOAD_LIVE);
  return stepper_.ContinueFrom(std::move(shard));
}

Status Resumer::FinishLoad(const std::string& folder) {
  if (folder.empty()) return {};
  Report("finishes the load from " + Quoted(folder) + ", in which its last trainer died");
  RETURN_IF_ERROR(loader_.Load(folder.c_str(), options_.stream));
  loader_.set_source(OFFLOAD_LIVE);  // The next trainer could not find that folder by itself.
  return {};
}

Status Resumer::StartOver(Tensors tensors, const LiveState& live,
                          const peer::FoundCheckpoint& checkpoint) {
  if (live.exists && !checkpoint.has_folder()) {
    return Error(
        absl::StatusCode::kDataLoss, "job ", Quoted(options_.name), " cannot resume: ", live.flaw,
        ". Start the same ranks on the same nodes, resume from a folder of checkpoints, or "
        "free the job on each node (offloadctl drop) to start afresh");
  }
  if (live.whole_for_other_ranks && live.newest.steps() > checkpoint.steps()) {
    return Invalid(
        "job ", Quoted(options_.name), " is at step ", live.newest.steps(), ", but ", live.flaw,
        ". Start that many, or free it (offloadctl drop) to go back to the checkpoint of step ",
        checkpoint.steps());
  }
  if (live.exists) {
    RETURN_IF_ERROR(loader_.VerifyWhole(checkpoint.folder(), tensors));
    Report("has live state that cannot be used, and is dropped: " + live.flaw);
  }
  attached_ = false;
  return connector_.Create(std::move(tensors),
                           options_.attach ? wire::MODE_REPLACE : wire::MODE_CREATE);
}

Status Resumer::LoadIfNewer(const LiveState& live, const peer::FoundCheckpoint& checkpoint) {
  const int64_t live_step = stepper_.last_step().number;
  if (checkpoint.has_folder() && (!live.usable() || checkpoint.steps() > live_step)) {
    RETURN_IF_ERROR(loader_.Load(checkpoint.folder().c_str(), options_.stream));
    if (live.usable()) Report(absl::StrCat("drops its older live state, of step ", live_step));
    Report(absl::StrCat("resumes at step ", stepper_.last_step().number, " from the checkpoint in ",
                        Quoted(checkpoint.folder())));
  } else if (live.usable()) {
    Report(absl::StrCat("resumes at step ", live_step, " from the daemon's live state"));
  } else {
    Report(absl::StrCat(
        "starts afresh: there is no ", options_.attach ? "live state" : "",
        options_.attach && !options_.resume_folder.empty() ? " and no " : "",
        options_.resume_folder.empty() ? "" : "checkpoint in " + Quoted(options_.resume_folder)));
  }
  return {};
}

}  // namespace offloadd
