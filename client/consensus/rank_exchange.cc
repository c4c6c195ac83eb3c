#include "client/consensus/rank_exchange.h"

#include <algorithm>
#include <random>

#include "storage/io/checksum.h"

namespace offloadd {
namespace {

// Returns whether any rank begins a pass.
StatusOr<bool> JudgeAnnouncements(const std::vector<std::string>& all) {
  using Intent = Council::Intent;
  constexpr const char* kNames[] = {"runs a backward pass", "steps", "reads the optimizer's state",
                                    "adds tensors",         "saves", "loads"};
  const auto intent_of = [&](size_t rank) {
    return static_cast<Intent>(std::clamp<int>(all[rank][0], 0, std::size(kNames) - 1));
  };
  const auto trains = [&](size_t rank) { return intent_of(rank) <= Intent::kStep; };
  bool pass = false;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (intent_of(rank) != intent_of(0) && !(trains(rank) && trains(0))) {
      return Invalid("rank 0 ", kNames[static_cast<int>(intent_of(0))], " while rank ", rank, " ",
                     kNames[static_cast<int>(intent_of(rank))],
                     ": all ranks must make that call together");
    }
    if (all[rank][1] != all[0][1]) {
      return Invalid("only one of ranks 0 and ", rank, " has discarded this step's gradients");
    }
    pass |= intent_of(rank) == Intent::kPass;
  }
  return pass;
}

}  // namespace

Status Council::Start() {
  if (rig_.data().size() == 1 && rig_.model().size() == 1) return {};
  ASSIGN_OR_RETURN(scratch_, rig_.device().Allocate(kScratchBytes));
  return {};
}

StatusOr<std::vector<std::string>> Council::Gather(Collective& group, std::string_view mine) {
  return GatherThrough({static_cast<char*>(scratch_.get()), kScratchBytes}, group, mine);
}

StatusOr<std::vector<std::string>> Council::GatherInBuffers(Collective& group,
                                                            std::string_view mine) {
  const std::span<char> buffers = rig_.all_buffers();
  return buffers.size() > kScratchBytes ? GatherThrough(buffers, group, mine) : Gather(group, mine);
}

// When a peer dies, NCCL lets the stream go on and leaves the buffer as it was, or partly filled.
// So each part ends in a checksum that is seeded with the round's number and the sender's rank.
StatusOr<std::vector<std::string>> Council::GatherThrough(std::span<char> scratch,
                                                          Collective& group,
                                                          std::string_view mine) {
  if (group.size() == 1) return std::vector{std::string(mine)};
  RETURN_IF_ERROR(rig_.MayBlock());
  constexpr int64_t kStampBytes = sizeof(uint64_t);
  const int64_t most =
      std::max<int64_t>(std::ssize(scratch) / group.size() / 16 * 16, 16) - kStampBytes;
  const Stream stream = rig_.work_stream();
  std::vector<std::string> all(group.size());
  std::string parts;
  for (int64_t at = 0; at < std::ssize(mine); at += most) {
    RETURN_IF_ERROR(rig_.CheckCancelled());
    const uint64_t round = ++rounds_[&group];
    const auto stamp = [&](std::string_view bytes, int rank) {
      return Checksum(bytes, round * group.size() + rank);
    };
    const std::string_view own = mine.substr(at, most);
    const int64_t part = std::ssize(own) + kStampBytes;
    parts = own;
    AppendBytes(parts, stamp(own, group.rank()));
    // The others are waiting by now, so no failure is one that the job survives.
    RETURN_IF_ERROR(
        Fatal(rig_.CopyAndAwait(&scratch[group.rank() * part], parts.data(), part, stream)));
    RETURN_IF_ERROR(group.AllGather(scratch.data(), part, stream));
    parts.resize(part * group.size());
    RETURN_IF_ERROR(
        Fatal(rig_.CopyAndAwait(parts.data(), scratch.data(), std::ssize(parts), stream)));
    RETURN_IF_ERROR(group.Poll());
    for (int rank = 0; rank < group.size(); ++rank) {
      const std::string_view theirs(&parts[rank * part], own.size());
      std::string_view tail(theirs.end(), kStampBytes);
      if (TakeBytes<uint64_t>(tail) != stamp(theirs, rank)) return NothingArrived(rank);
      all[rank] += theirs;
    }
  }
  return all;
}

StatusOr<std::vector<std::string>> Council::GatherUneven(Collective& group, std::string mine) {
  std::string length;
  AppendBytes(length, mine.size());
  ASSIGN_OR_RETURN(const auto lengths, Gather(group, length));
  std::vector<size_t> sizes;
  sizes.reserve(lengths.size());
  for (std::string_view bytes : lengths) sizes.push_back(TakeBytes<size_t>(bytes));
  mine.resize(std::ranges::max(sizes));
  ASSIGN_OR_RETURN(auto all, Gather(group, mine));
  for (size_t rank = 0; rank < all.size(); ++rank) all[rank].resize(sizes[rank]);
  return all;
}

StatusOr<Council::Grid> Council::GatherAll(std::string mine) {
  ASSIGN_OR_RETURN(const auto row, GatherUneven(rig_.data(), std::move(mine)));
  std::string packed;
  for (const std::string& item : row) {
    AppendBytes(packed, item.size());
    packed += item;
  }
  ASSIGN_OR_RETURN(const auto rows, GatherUneven(rig_.model(), std::move(packed)));
  Grid grid;
  for (std::string_view rest : rows) {
    for (grid.emplace_back(); !rest.empty(); rest.remove_prefix(grid.back().back().size())) {
      const auto size = TakeBytes<size_t>(rest);
      grid.back().emplace_back(rest.substr(0, size));
    }
  }
  return grid;
}

StatusOr<uint64_t> Council::DrawId() {
  std::string mine;
  AppendBytes(mine, uint64_t{std::random_device()()} << 32 | std::random_device()());
  ASSIGN_OR_RETURN(const auto all, Gather(rig_.data(), mine));
  std::string_view first = all[0];
  return TakeBytes<uint64_t>(first);
}

Status Council::Agree(Collective& group, const Status& mine) {
  if (absl::IsAborted(mine)) return mine;  // The others cannot be reached.
  std::string text;
  if (!mine.ok()) text = static_cast<char>(mine.code()) + std::string(mine.message());
  ASSIGN_OR_RETURN(const auto all, GatherUneven(group, text));
  RETURN_IF_ERROR(mine);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].empty()) continue;
    return Error(static_cast<absl::StatusCode>(all[rank][0]),
                 &group == &rig_.model() ? "model-parallel " : "", "rank ", rank, ": ",
                 all[rank].substr(1));
  }
  return {};
}

StatusOr<bool> Council::AnnounceTo(Collective& group, Intent intent, bool has_passes) {
  constexpr int kTriesForASave = 20;
  constexpr Seconds kPause(0.05);
  gave_up_ = false;
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const auto all,
                     Gather(group, std::string{static_cast<char>(intent), has_passes}));
    auto pass = JudgeAnnouncements(all);
    if (pass.ok()) return pass;
    gave_up_ = IsSet(abandoned_);
    ASSIGN_OR_RETURN(const auto leaving, Gather(group, gave_up_ ? "1" : "0"));
    if (gave_up_) return pass;
    if (std::ranges::count(leaving, "1") > 0) {
      tries = 0;
      continue;
    }
    // A rank that saves after Ctrl-C may have had the signal a moment before the others.
    const auto saves = [](const std::string& theirs) {
      return theirs[0] == static_cast<char>(Intent::kSave);
    };
    if (tries == kTriesForASave || std::ranges::none_of(all, saves)) return pass;
    std::this_thread::sleep_for(kPause);
  }
}

StatusOr<bool> Council::Announce(Intent intent, bool has_passes) {
  return AnnounceTo(rig_.data(), intent, has_passes);
}

Status Council::AnnounceToStages(Intent intent, const Status& mine) {
  if (absl::IsAborted(mine) || (gave_up_ && !mine.ok())) return mine;
  return AnnounceTo(rig_.model(), intent, false).status();
}

Status Council::AnnounceAll(Intent intent, const Status& mine) {
  Status status = Announce(intent).status();
  if (status.ok()) status = Agree(rig_.data(), mine);
  RETURN_IF_ERROR(AnnounceToStages(intent, status));
  return Agree(rig_.model(), status);
}

Status Council::Compare(Collective& group, const std::vector<std::string>& lines) {
  constexpr size_t kBlock = 512;
  const auto line = [&](size_t i) { return i < lines.size() ? lines[i] : "no more tensors"; };
  // Goes one line past the end, where a rank with more lines differs.
  for (size_t first = 0; group.size() > 1 && first <= lines.size(); first += kBlock) {
    std::string hashes;
    for (size_t i = first; i < first + kBlock; ++i)
      AppendBytes(hashes, std::hash<std::string>()(line(i)));
    ASSIGN_OR_RETURN(const auto all, Gather(group, hashes));
    for (size_t i = 0; i < kBlock; ++i) {
      const size_t at = i * sizeof(size_t);
      const auto other = std::ranges::find_if(all, [&](const std::string& theirs) {
        return theirs.compare(at, sizeof(size_t), all[0], at, sizeof(size_t)) != 0;
      });
      if (other == all.end()) continue;
      ASSIGN_OR_RETURN(const auto texts, GatherUneven(group, line(first + i)));
      const int64_t rank = other - all.begin();
      return Invalid("the ranks differ: rank 0 has ", texts[0], " where rank ", rank, " has ",
                     texts[rank]);
    }
  }
  return {};
}

}  // namespace offloadd
