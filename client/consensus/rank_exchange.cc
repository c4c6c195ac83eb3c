#include "client/consensus/rank_exchange.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <random>
#include <thread>

#include "storage/io/checksum.h"

namespace offloadd {
namespace {

using Intent = RankExchange::Intent;

// A message's size and its checksum travel outside it, as numbers of this many bytes.
constexpr int64_t kNumberBytes = sizeof(uint64_t);

std::string EncodeNumber(uint64_t number) {
  std::string bytes(kNumberBytes, 0);
  google::protobuf::io::CodedOutputStream::WriteLittleEndian64ToArray(
      number, reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

uint64_t DecodeNumber(const char* bytes) {
  uint64_t number = 0;
  google::protobuf::io::CodedInputStream::ReadLittleEndian64FromArray(
      reinterpret_cast<const uint8_t*>(bytes), &number);
  return number;
}

Intent IntentOf(const peer::Announcement& announcement) {
  return static_cast<Intent>(
      std::min(announcement.intent(), static_cast<uint32_t>(Intent::kRelease)));
}

// Returns whether any rank begins a pass.
StatusOr<bool> CompareAnnouncements(const std::vector<peer::Announcement>& all) {
  constexpr const char* kNames[] = {"runs a backward pass",
                                    "steps",
                                    "reads the optimizer's state",
                                    "adds tensors",
                                    "saves",
                                    "loads",
                                    "releases or reacquires its weights"};
  const Intent first = IntentOf(all[0]);
  bool pass = false;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const Intent intent = IntentOf(all[rank]);
    const bool both_train = intent <= Intent::kStep && first <= Intent::kStep;
    if (intent != first && !both_train) {
      return Invalid("rank 0 ", kNames[static_cast<int>(first)], " while rank ", rank, " ",
                     kNames[static_cast<int>(intent)], ": all ranks must make that call together");
    }
    if (all[rank].has_passes() != all[0].has_passes()) {
      return Invalid("only one of ranks 0 and ", rank, " has discarded this step's gradients");
    }
    pass |= intent == Intent::kPass;
  }
  return pass;
}

}  // namespace

uint64_t RandomId() { return uint64_t{std::random_device()()} << 32 | std::random_device()(); }

Status UnreadableMessage(size_t rank) {
  return Error(absl::StatusCode::kInternal, "cannot read what rank ", rank,
               " has sent: all ranks must run the same release of offloadd");
}

Status RankExchange::Start() {
  if (context_.data().size() == 1 && context_.model().size() == 1) return {};
  ASSIGN_OR_RETURN(scratch_, context_.device().Allocate(kScratchBytes));
  return {};
}

StatusOr<std::vector<std::string>> RankExchange::GatherBytes(Collective& group,
                                                             std::string_view mine) {
  return GatherThrough({static_cast<char*>(scratch_.get()), kScratchBytes}, group, mine);
}

StatusOr<std::vector<std::string>> RankExchange::GatherInBuffers(Collective& group,
                                                                 std::string_view mine) {
  const std::span<char> buffers = context_.all_buffers();
  return buffers.size() > kScratchBytes ? GatherThrough(buffers, group, mine)
                                        : GatherBytes(group, mine);
}

// When a peer dies, NCCL lets the stream go on and leaves the buffer as it was, or partly filled.
// So each part ends in a checksum that is seeded with the round's number and the sender's rank.
StatusOr<std::vector<std::string>> RankExchange::GatherThrough(std::span<char> scratch,
                                                               Collective& group,
                                                               std::string_view mine) {
  if (group.size() == 1) return std::vector{std::string(mine)};
  RETURN_IF_ERROR(context_.MayBlock());
  const int64_t most =
      std::max<int64_t>(std::ssize(scratch) / group.size() / 16 * 16, 16) - kNumberBytes;
  const Stream stream = context_.work_stream();
  std::vector<std::string> all(group.size());
  std::string parts;
  for (int64_t at = 0; at < std::ssize(mine); at += most) {
    RETURN_IF_ERROR(context_.CheckCancelled());
    const uint64_t round = ++rounds_[&group];
    const auto checksum = [&](std::string_view bytes, int rank) {
      return Checksum(bytes, round * group.size() + rank);
    };
    const std::string_view own = mine.substr(at, most);
    const int64_t part = std::ssize(own) + kNumberBytes;
    parts = own;
    parts += EncodeNumber(checksum(own, group.rank()));
    // The others are waiting by now, so no failure is one that the job survives.
    RETURN_IF_ERROR(
        Fatal(context_.CopyAndAwait(&scratch[group.rank() * part], parts.data(), part, stream)));
    RETURN_IF_ERROR(group.AllGather(scratch.data(), part, stream));
    parts.resize(part * group.size());
    RETURN_IF_ERROR(
        Fatal(context_.CopyAndAwait(parts.data(), scratch.data(), std::ssize(parts), stream)));
    RETURN_IF_ERROR(group.Poll());
    for (int rank = 0; rank < group.size(); ++rank) {
      const std::string_view theirs(&parts[rank * part], own.size());
      if (DecodeNumber(theirs.data() + theirs.size()) != checksum(theirs, rank)) {
        return NothingArrived(rank);
      }
      all[rank] += theirs;
    }
  }
  return all;
}

StatusOr<std::vector<std::string>> RankExchange::GatherStrings(Collective& group,
                                                               std::string mine) {
  ASSIGN_OR_RETURN(const auto sizes, GatherBytes(group, EncodeNumber(mine.size())));
  uint64_t longest = 0;
  for (const std::string& size : sizes) longest = std::max(longest, DecodeNumber(size.data()));
  mine.resize(longest);
  ASSIGN_OR_RETURN(auto all, GatherBytes(group, mine));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    all[rank].resize(DecodeNumber(sizes[rank].data()));
  }
  return all;
}

StatusOr<RankExchange::Grid<std::string>> RankExchange::GatherAllStrings(std::string mine) {
  ASSIGN_OR_RETURN(auto messages, GatherStrings(context_.data(), std::move(mine)));
  peer::Stage own;
  for (std::string& message : messages) own.add_messages(std::move(message));
  ASSIGN_OR_RETURN(const auto stages, GatherUneven(context_.model(), own));
  Grid<std::string> grid;
  for (const peer::Stage& stage : stages) {
    if (stage.messages().empty()) return UnreadableMessage(grid.size());
    grid.emplace_back(stage.messages().begin(), stage.messages().end());
  }
  return grid;
}

StatusOr<uint64_t> RankExchange::DrawId() {
  peer::Id mine;
  mine.set_value(RandomId());
  ASSIGN_OR_RETURN(const auto all, Gather(context_.data(), mine));
  return all[0].value();
}

Status RankExchange::Agree(Collective& group, const Status& mine) {
  // After kAborted the others cannot be reached.
  if (group.size() == 1 || absl::IsAborted(mine)) return mine;
  peer::Failure failure;
  if (!mine.ok()) {
    failure.set_code(mine.raw_code());
    failure.set_message(std::string(mine.message()));
  }
  ASSIGN_OR_RETURN(const auto all, GatherUneven(group, failure));
  RETURN_IF_ERROR(mine);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank].has_code()) continue;
    return Error(static_cast<absl::StatusCode>(all[rank].code()),
                 &group == &context_.model() ? "model-parallel " : "", "rank ", rank, ": ",
                 all[rank].message());
  }
  return {};
}

StatusOr<bool> RankExchange::AnnounceTo(Collective& group, Intent intent, bool has_passes) {
  constexpr int kTriesForASave = 20;
  constexpr Seconds kPause(0.05);
  gave_up_ = false;
  if (group.size() == 1) return intent == Intent::kPass;
  peer::Announcement mine;
  mine.set_intent(static_cast<uint32_t>(intent));
  mine.set_has_passes(has_passes);
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const auto all, Gather(group, mine));
    auto pass = CompareAnnouncements(all);
    if (pass.ok()) return pass;
    gave_up_ = IsSet(abandoned_);
    peer::Withdrawal withdrawal;
    withdrawal.set_gave_up(gave_up_);
    ASSIGN_OR_RETURN(const auto withdrawals, Gather(group, withdrawal));
    if (gave_up_) return pass;
    if (std::ranges::any_of(withdrawals, &peer::Withdrawal::gave_up)) {
      tries = 0;
      continue;
    }
    // A rank that saves after Ctrl-C may have had the signal a moment before the others.
    const bool one_saves = std::ranges::count(all, Intent::kSave, IntentOf) > 0;
    if (tries == kTriesForASave || !one_saves) return pass;
    std::this_thread::sleep_for(kPause);
  }
}

StatusOr<bool> RankExchange::Announce(Intent intent, bool has_passes) {
  return AnnounceTo(context_.data(), intent, has_passes);
}

Status RankExchange::AnnounceToStages(Intent intent, const Status& mine) {
  if (absl::IsAborted(mine) || (gave_up_ && !mine.ok())) return mine;
  return AnnounceTo(context_.model(), intent, false).status();
}

Status RankExchange::AnnounceAll(Intent intent, const Status& mine) {
  Status status = Announce(intent).status();
  if (status.ok()) status = Agree(context_.data(), mine);
  RETURN_IF_ERROR(AnnounceToStages(intent, status));
  return Agree(context_.model(), status);
}

Status RankExchange::Compare(Collective& group, const std::vector<std::string>& lines) {
  constexpr int kBlock = 512;
  const auto line = [&](size_t i) { return i < lines.size() ? lines[i] : "no more tensors"; };
  // Goes one line past the end, where a rank with more lines differs.
  for (size_t first = 0; group.size() > 1 && first <= lines.size(); first += kBlock) {
    peer::LineHashes mine;
    for (int i = 0; i < kBlock; ++i) mine.add_hashes(std::hash<std::string>()(line(first + i)));
    ASSIGN_OR_RETURN(const auto all, Gather(group, mine));
    for (int i = 0; i < kBlock; ++i) {
      for (size_t rank = 0; rank < all.size(); ++rank) {
        if (all[rank].hashes_size() != kBlock) return UnreadableMessage(rank);
        if (all[rank].hashes(i) == all[0].hashes(i)) continue;
        ASSIGN_OR_RETURN(const auto texts, GatherStrings(group, line(first + i)));
        return Invalid("the ranks differ: rank 0 has ", texts[0], " where rank ", rank, " has ",
                       texts[rank]);
      }
    }
  }
  return {};
}

}  // namespace offloadd
