// Opening a job that may have run before: from its live state, from a checkpoint, or afresh.
#include "base/log.h"
#include "base/text.h"
#include "client/job/job.h"
#include "client/job/tensor_pairing.h"

namespace offloadd {

void Job::Report(const std::string& line) const {
  if (rig_->data().rank() != 0 || rig_->model().rank() != 0) return;
  Log(options_.name.empty() ? "the job" : "job " + Quoted(options_.name), " ", line);
}

Status Job::Resume(Tensors tensors) {
  RETURN_IF_ERROR(council_.AgreeAll(CheckTensors(tensors)));
  RETURN_IF_ERROR(council_.AgreeAll(CheckAgainstRunning(*tensors)));
  ASSIGN_OR_RETURN(Survey survey, SurveyDaemons());
  ASSIGN_OR_RETURN(const Found found, FindCheckpoint());
  if (survey.usable() && !survey.unfinished_load.empty()) {
    Status whole = council_.AgreeAll(VerifyWhole({survey.unfinished_load}, *tensors));
    if (!whole.ok() && !IsRefusal(whole)) return whole;
    if (!whole.ok()) {
      survey.flaw = absl::StrCat("its last trainer died in a load, which cannot be made again (",
                                 whole.message(), ")");
    }
  }
  auto progress = survey.usable() ? TakeOver(survey) : wire::ShardProgress();
  if (absl::IsDataLoss(progress.status())) survey.flaw = std::string(progress.status().message());
  if (survey.usable()) {
    RETURN_IF_ERROR(progress.status());
    RETURN_IF_ERROR(Attach(*std::move(tensors), *std::move(progress)));
    RETURN_IF_ERROR(FinishLoad(survey.unfinished_load));
  } else {
    RETURN_IF_ERROR(StartOver(std::move(tensors), survey, found));
  }
  if (!found.folder.empty() && (!survey.usable() || found.steps > last_step_.number)) {
    const int64_t live_step = last_step_.number;
    RETURN_IF_ERROR(Load(found.folder.c_str(), options_.stream));
    if (survey.usable()) Report(absl::StrCat("drops its older live state, of step ", live_step));
    Report(absl::StrCat("resumes at step ", last_step_.number, " from the checkpoint in ",
                        Quoted(found.folder)));
  } else if (survey.usable()) {
    Report(absl::StrCat("resumes at step ", last_step_.number, " from the daemon's live state"));
  } else {
    Report(absl::StrCat(
        "starts afresh: there is no ", options_.attach ? "live state" : "",
        options_.attach && !options_.resume_folder.empty() ? " and no " : "",
        options_.resume_folder.empty() ? "" : "checkpoint in " + Quoted(options_.resume_folder)));
  }
  just_resumed_ = source_ != OFFLOAD_FRESH;
  return {};
}

Status Job::FinishLoad(const std::string& folder) {
  if (folder.empty()) return {};
  Report("finishes the load from " + Quoted(folder) + ", in which its last trainer died");
  RETURN_IF_ERROR(Load(folder.c_str(), options_.stream));
  source_ = OFFLOAD_LIVE;  // The next trainer could not find that folder by itself.
  return {};
}

// A script that could not take the job over must not fence out the trainer that is running it.
Status Job::CheckAgainstRunning(const std::vector<TensorSpec>& tensors) const {
  if (!options_.attach) return {};
  wire::Open which;
  which.set_name(options_.name);
  which.set_rank(rig_->data().rank());
  which.set_model_parallel_rank(rig_->model().rank());
  ASSIGN_OR_RETURN(const Address address, Address::Resolve(options_.address, options_.nvme_dir));
  auto reader = ShardReader::Open(address, which, rig_->patience());
  if (!reader.ok() || !reader->progress().has_trainer() || !reader->progress().has_state())
    return {};
  const std::string source = "the running job " + Quoted(options_.name);
  const wire::Open& made = reader->progress().open();
  if (made.world_size() != rig_->data().size() ||
      made.model_parallel_size() != rig_->model().size()) {
    return Invalid(source, " has ", made.world_size(), " data-parallel and ",
                   made.model_parallel_size(), " model-parallel ranks");
  }
  RETURN_IF_ERROR(CheckAlgorithm(made.algorithm(), source));
  wire::Add all;
  std::vector<int64_t> steps;
  if (!reader->Describe(all, steps).ok()) return {};
  const std::vector<wire::Tensor> stored(all.tensors().begin(), all.tensors().end());
  return MatchTensors(tensors, stored, source, nullptr).status();
}

// Each rank fences its own shard before it reports, so once all have, no shard can move on.
StatusOr<Survey> Job::SurveyDaemons() {
  if (!options_.attach) return Survey();
  attached_ = true;
  RETURN_IF_ERROR(council_.AgreeAll(Connect(wire::MODE_ATTACH)));
  wire::Reply mine = rig_->transport().session().greeting();
  if (mine.has_progress()) {
    mine.mutable_progress()->clear_updated();
    if (mine.progress().has_prepared()) mine.mutable_progress()->mutable_prepared()->Clear();
  } else {
    rig_->set_transport(nullptr);
  }
  ASSIGN_OR_RETURN(const Council::Grid replies, council_.GatherAll(mine.SerializeAsString()));
  return Survey::Of(replies);
}

StatusOr<Job::Found> Job::FindCheckpoint() {
  if (options_.resume_folder.empty()) return Found();
  std::string mine;
  const auto look = [&]() -> Status {
    ASSIGN_OR_RETURN(const std::string folder,
                     CheckpointReader::FindNewest(options_.resume_folder));
    if (folder.empty()) return {};
    ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::Open(folder));
    AppendBytes(mine, reader.manifest().steps);
    mine += folder;
    return {};
  };
  const bool leads = rig_->data().rank() == 0 && rig_->model().rank() == 0;
  RETURN_IF_ERROR(council_.AgreeAll(leads ? look() : Status()));
  ASSIGN_OR_RETURN(const Council::Grid all, council_.GatherAll(mine));
  std::string_view found = all[0][0];
  if (found.empty()) return Found();
  const auto steps = TakeBytes<int64_t>(found);
  return Found{std::string(found), steps};
}

// Live state is given up only for a checkpoint that will load. The ranks take its tensors in turn.
Status Job::VerifyWhole(const Found& found, const std::vector<TensorSpec>& tensors) const {
  ASSIGN_OR_RETURN(Loading loading, OpenCheckpoint(found.folder.c_str(), tensors));
  for (size_t t = rig_->data().rank(); t < tensors.size(); t += rig_->data().size()) {
    RETURN_IF_ERROR(rig_->CheckCancelled());
    ASSIGN_OR_RETURN(const int64_t count, CheckTensor(tensors[t].description));
    RETURN_IF_ERROR(loading.reader.Verify(loading.saved_index[t], states(), 0, count));
  }
  return {};
}

Status Job::StartOver(Tensors tensors, const Survey& survey, const Found& found) {
  if (survey.exists && found.folder.empty()) {
    return Error(
        absl::StatusCode::kDataLoss, "job ", Quoted(options_.name), " cannot resume: ", survey.flaw,
        ". Start the same ranks on the same nodes, resume from a folder of checkpoints, or "
        "free the job on each node (offloadctl drop) to start afresh");
  }
  if (survey.whole_for_other_ranks && survey.leader.steps() > found.steps) {
    return Invalid(
        "job ", Quoted(options_.name), " is at step ", survey.leader.steps(), ", but ", survey.flaw,
        ". Start that many, or free it (offloadctl drop) to go back to the checkpoint of step ",
        found.steps);
  }
  if (survey.exists) {
    RETURN_IF_ERROR(council_.AgreeAll(VerifyWhole(found, *tensors)));
    Report("has live state that cannot be used, and is dropped: " + survey.flaw);
  }
  rig_->set_transport(nullptr);
  attached_ = false;
  sequence_ = 0;
  return OpenNew(std::move(tensors), options_.attach ? wire::MODE_REPLACE : wire::MODE_CREATE);
}

// Nobody commits before all have voted, so a shard that lags still has its gradients and settings.
Status Job::RollForward(const Survey& survey) {
  const wire::ShardProgress mine = rig_->transport().session().greeting().progress();
  sequence_ = mine.sequence();
  if (survey.abandons_load) return Fatal(AbandonLoad());
  if (!survey.lagging) return {};
  const bool lags = sequence_ < survey.leader.sequence();
  ASSIGN_OR_RETURN(const auto all, council_.GatherUneven(rig_->data(), lags ? mine.prepared().sent()
                                                                            : mine.updated()));
  if (!lags) return {};
  Log("rank ", rig_->data().rank(), " finishes the step that its last trainer had voted on");
  Flags sent = mine.prepared().sent();
  for (const Flags& theirs : all) {
    for (size_t t = 0; t < std::min(sent.size(), theirs.size()); ++t) sent[t] |= theirs[t];
  }
  return Fatal(Commit(mine.prepared(), std::move(sent), survey.leader.grad_norm()).status());
}

StatusOr<wire::ShardProgress> Job::TakeOver(const Survey& survey) {
  RETURN_IF_ERROR(council_.AgreeAll(RollForward(survey)));
  return RefillSlots(true);
}

Status Job::Attach(std::vector<TensorSpec> tensors, wire::ShardProgress progress) {
  RETURN_IF_ERROR(council_.AgreeAll(CheckAlgorithm(
      progress.open().algorithm(), "the live state of job " + Quoted(options_.name))));
  identity_.set_job_id(progress.open().job_id());
  left_cleanly_ = progress.left_cleanly();
  if (progress.merged()) {
    Log("warning: the weights of rank ", rig_->data().rank(),
        " already have some or all of the changes that the script made to them after step ",
        progress.steps());
  }
  plan_.set_bucket_elements(progress.open().bucket_elements());
  RETURN_IF_ERROR(council_.Agree(rig_->model(), AdoptPlan(std::move(tensors), progress.extents())));
  if (options_.accumulate) {
    wire::Request request;
    request.mutable_reserve();
    RETURN_IF_ERROR(council_.AgreeAll(rig_->Call(request).status()));
  }
  RETURN_IF_ERROR(rig_->FollowCaller(options_.stream));
  return ReturnWeights(std::move(progress), OFFLOAD_LIVE);
}

// Lays the caller's tensors out as the daemon has them, whatever their order and however they were
// added.
Status Job::AdoptPlan(std::vector<TensorSpec> tensors, int64_t extents) {
  std::vector<wire::Tensor> stored;
  std::vector<size_t> ends;
  const auto match = [&]() -> Status {
    wire::Request request;
    for (int64_t extent = 0; extent < extents; ++extent) {
      request.mutable_describe()->set_extent(extent);
      ASSIGN_OR_RETURN(const wire::Reply reply, rig_->Call(request));
      stored.insert(stored.end(), reply.add().tensors().begin(), reply.add().tensors().end());
      ends.push_back(stored.size());
    }
    const std::string source = "the live state of job " + Quoted(options_.name);
    ASSIGN_OR_RETURN(plan_index_, MatchTensors(tensors, stored, source, nullptr));
    return {};
  };
  RETURN_IF_ERROR(council_.Agree(rig_->data(), match()));
  std::vector<TensorSpec> ordered(tensors.size());
  for (size_t t = 0; t < tensors.size(); ++t) {
    ordered[plan_index_[t]] = std::move(tensors[t]);
    ordered[plan_index_[t]].description = std::move(stored[plan_index_[t]]);
  }
  const auto at = [&](int64_t index) { return std::make_move_iterator(ordered.begin() + index); };
  for (const size_t end : ends) RETURN_IF_ERROR(Extend({at(plan_.tensor_count()), at(end)}));
  PlanGrew();
  return {};
}

}  // namespace offloadd
