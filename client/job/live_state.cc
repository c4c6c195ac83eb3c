#include "client/job/live_state.h"

#include <optional>

namespace offloadd {
namespace {

void FindUnfinishedLoad(const std::vector<std::vector<wire::Reply>>& replies, LiveState& live) {
  std::optional<std::string> folder;
  bool changed = false;
  for (const auto& stage : replies) {
    for (const wire::Reply& reply : stage) {
      const wire::ShardProgress& progress = reply.progress();
      if (progress.has_loading()) folder = progress.loading();
      changed |= progress.load_has_written() || progress.load_id() != stage[0].progress().load_id();
    }
  }
  live.abandons_load = folder && !changed;
  if (folder && changed) live.unfinished_load = *folder;
}

std::string FlawOf(const wire::Reply& reply, const LiveState& live, int64_t stages, int64_t ranks) {
  const wire::ShardProgress& newest = live.newest;
  const wire::ShardProgress& mine = reply.progress();
  if (!reply.has_progress()) return "finds no state for it on its node";
  if (mine.open().world_size() != ranks || mine.open().model_parallel_size() != stages) {
    return absl::StrCat("finds that it was made for ", mine.open().world_size(),
                        " data-parallel and ", mine.open().model_parallel_size(),
                        " model-parallel ranks, not ", ranks, " and ", stages);
  }
  if (mine.open().job_id() != newest.open().job_id()) return "finds the state of another run";
  if (!live.unfinished_load.empty()) return "";
  if (mine.sequence() + 1 == newest.sequence() && mine.has_prepared()) return "";
  const bool is_mended = mine.has_loading() && live.abandons_load;
  if (!mine.damage().empty() && !is_mended) return "finds that " + mine.damage();
  if (mine.has_state() && mine.sequence() == newest.sequence() && mine.steps() == newest.steps()) {
    return "";
  }
  return absl::StrCat("is at step ", mine.steps(), " and another at ", newest.steps());
}

}  // namespace

LiveState LiveState::Of(const std::vector<std::vector<wire::Reply>>& replies) {
  LiveState live;
  for (const auto& stage : replies) {
    for (const wire::Reply& reply : stage) {
      const wire::ShardProgress& progress = reply.progress();
      live.exists |= reply.namesakes() > 0 || progress.has_state();
      if (progress.has_state() &&
          (!live.newest.has_state() || progress.sequence() > live.newest.sequence())) {
        live.newest = progress;
      }
    }
  }
  FindUnfinishedLoad(replies, live);
  const wire::Open& made = live.newest.open();
  live.whole_for_other_ranks =
      replies[0][0].namesakes() == made.world_size() * made.model_parallel_size() &&
      (made.world_size() != std::ssize(replies[0]) ||
       made.model_parallel_size() != std::ssize(replies));
  for (size_t stage = 0; stage < replies.size(); ++stage) {
    for (size_t rank = 0; rank < replies[stage].size() && live.flaw.empty(); ++rank) {
      const wire::Reply& reply = replies[stage][rank];
      live.lagging |= reply.progress().sequence() < live.newest.sequence();
      const std::string flaw = FlawOf(reply, live, std::ssize(replies), std::ssize(replies[stage]));
      if (flaw.empty()) continue;
      live.flaw = absl::StrCat(
          "rank ", rank, replies.size() > 1 ? absl::StrCat(" of stage ", stage) : "", " ", flaw);
    }
  }
  return live;
}

}  // namespace offloadd
