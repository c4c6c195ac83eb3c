#include "client/job/live_state.h"

namespace offloadd {
namespace {

void FindUnfinishedLoad(const std::vector<std::vector<wire::Reply>>& grid, Survey& survey) {
  std::optional<std::string> folder;
  bool changed = false;
  for (const auto& stage : grid) {
    for (const wire::Reply& reply : stage) {
      const wire::ShardProgress& progress = reply.progress();
      if (progress.has_loading()) folder = progress.loading();
      changed |= progress.load_has_written() || progress.load_id() != stage[0].progress().load_id();
    }
  }
  survey.abandons_load = folder && !changed;
  if (folder && changed) survey.unfinished_load = *folder;
}

std::string FlawOf(const wire::Reply& reply, const Survey& survey, int64_t stages, int64_t ranks) {
  const wire::ShardProgress& leader = survey.leader;
  const wire::ShardProgress& mine = reply.progress();
  if (!reply.has_progress()) return "finds no state for it on its node";
  if (mine.open().world_size() != ranks || mine.open().model_parallel_size() != stages) {
    return absl::StrCat("finds that it was made for ", mine.open().world_size(),
                        " data-parallel and ", mine.open().model_parallel_size(),
                        " model-parallel ranks, not ", ranks, " and ", stages);
  }
  if (mine.open().job_id() != leader.open().job_id()) return "finds the state of another run";
  if (!survey.unfinished_load.empty()) return "";
  if (mine.sequence() + 1 == leader.sequence() && mine.has_prepared()) return "";
  const bool is_mended = mine.has_loading() && survey.abandons_load;
  if (!mine.damage().empty() && !is_mended) return "finds that " + mine.damage();
  if (mine.has_state() && mine.sequence() == leader.sequence() && mine.steps() == leader.steps()) {
    return "";
  }
  return absl::StrCat("is at step ", mine.steps(), " and another at ", leader.steps());
}

}  // namespace

Survey Survey::Of(const Council::Grid& replies) {
  Survey survey;
  std::vector<std::vector<wire::Reply>> grid;
  for (const auto& row : replies) {
    grid.emplace_back();
    for (const std::string& bytes : row) {
      wire::Reply& reply = grid.back().emplace_back();
      reply.ParseFromString(bytes);
      const wire::ShardProgress& progress = reply.progress();
      survey.exists |= reply.namesakes() > 0 || progress.has_state();
      if (progress.has_state() &&
          (!survey.leader.has_state() || progress.sequence() > survey.leader.sequence())) {
        survey.leader = progress;
      }
    }
  }
  FindUnfinishedLoad(grid, survey);
  const wire::Open& made = survey.leader.open();
  survey.whole_for_other_ranks =
      grid[0][0].namesakes() == made.world_size() * made.model_parallel_size() &&
      (made.world_size() != std::ssize(grid[0]) || made.model_parallel_size() != std::ssize(grid));
  for (size_t stage = 0; stage < grid.size(); ++stage) {
    for (size_t rank = 0; rank < grid[stage].size() && survey.flaw.empty(); ++rank) {
      const wire::Reply& reply = grid[stage][rank];
      survey.lagging |= reply.progress().sequence() < survey.leader.sequence();
      const std::string flaw = FlawOf(reply, survey, std::ssize(grid), std::ssize(grid[stage]));
      if (flaw.empty()) continue;
      survey.flaw = absl::StrCat(
          "rank ", rank, grid.size() > 1 ? absl::StrCat(" of stage ", stage) : "", " ", flaw);
    }
  }
  return survey;
}

}  // namespace offloadd
