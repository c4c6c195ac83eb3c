// Small exchanges of host data between ranks, carried by the device's all-gather.
#ifndef CLIENT_CONSENSUS_RANK_EXCHANGE_H_
#define CLIENT_CONSENSUS_RANK_EXCHANGE_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "client/consensus/messages.pb.h"
#include "client/runtime/job_context.h"

namespace offloadd {

// A number that no other job or load has.
uint64_t RandomId();

// For a message that arrived whole, and yet is not what this rank expects.
Status UnreadableMessage(size_t rank);

// Every method is collective over `group`, and gives all its ranks the same answer. With one rank
// nothing is sent. The messages are those of messages.proto.
//
// It borrows the context, and owns a little device memory. One thread at a time. After a refusal
// the ranks are still in step. After any other failure no exchange may follow.
class RankExchange {
 public:
  // Device memory, taken only if there are other ranks.
  static constexpr int64_t kScratchBytes = 1 << 20;

  // Indexed by model-parallel and then data-parallel rank.
  template <typename T>
  using Grid = std::vector<std::vector<T>>;

  explicit RankExchange(JobContext& context) : context_(context) {}
  Status Start();

  // Each rank's message, in rank order, in one round. It must be of the same size on all ranks.
  template <typename Message>
  StatusOr<std::vector<Message>> Gather(Collective& group, const Message& mine) {
    if (group.size() == 1) return std::vector<Message>(1, mine);
    ASSIGN_OR_RETURN(const auto all, GatherBytes(group, mine.SerializeAsString()));
    return ParseEach<Message>(all);
  }

  // The same for messages or strings of any size, in two rounds, or in one if all are empty.
  template <typename Message>
  StatusOr<std::vector<Message>> GatherUneven(Collective& group, const Message& mine) {
    ASSIGN_OR_RETURN(const auto all, GatherStrings(group, mine.SerializeAsString()));
    return ParseEach<Message>(all);
  }
  StatusOr<std::vector<std::string>> GatherStrings(Collective& group, std::string mine);

  // The same over both groups.
  template <typename Message>
  StatusOr<Grid<Message>> GatherAll(const Message& mine) {
    ASSIGN_OR_RETURN(const auto all, GatherAllStrings(mine.SerializeAsString()));
    Grid<Message> grid(all.size());
    for (size_t stage = 0; stage < all.size(); ++stage) {
      ASSIGN_OR_RETURN(grid[stage], ParseEach<Message>(all[stage]));
    }
    return grid;
  }
  StatusOr<Grid<std::string>> GatherAllStrings(std::string mine);

  // Gathers long arrays of equal size, through the bucket buffers, which must be free.
  StatusOr<std::vector<std::string>> GatherInBuffers(Collective& group, std::string_view mine);

  // Returns `mine` if it is a failure, else the first other rank's failure with that rank named.
  Status Agree(Collective& group, const Status& mine);
  Status AgreeAll(const Status& mine) {
    return Agree(context_.model(), Agree(context_.data(), mine));
  }

  // The first data-parallel rank's RandomId.
  StatusOr<uint64_t> DrawId();

  // The Python package uses these numbers too.
  enum class Intent : char { kPass, kStep, kRead, kAdd, kSave, kLoad, kRelease };

  // Comes before each series of data-parallel collectives. Ranks that mean to do different things
  // get an error here, instead of collectives that do not match. Returns whether any rank begins a
  // pass, which the ranks that are stepping must then join. `has_passes`: the step has had one
  // before.
  StatusOr<bool> Announce(Intent intent, bool has_passes = false);

  // The same before an exchange between the model-parallel ranks. `mine` is how the data-parallel
  // part of the call went. A call that was given up there is not announced, and only returns it.
  Status AnnounceToStages(Intent intent, const Status& mine);

  // Announces a call to both groups, and returns any rank's failure.
  Status AnnounceAll(Intent intent, const Status& mine);

  // While `*flag` is set, the caller has stopped waiting for the call that is running, as after
  // Ctrl-C. If other ranks announce something else, that call is refused, and theirs goes on to
  // meet this rank's next one.
  void WatchAbandoned(const volatile int* flag) { abandoned_ = flag; }

  // Refuses with the first line on which two ranks differ.
  Status Compare(Collective& group, const std::vector<std::string>& lines);

 private:
  template <typename Message>
  static StatusOr<std::vector<Message>> ParseEach(const std::vector<std::string>& all) {
    std::vector<Message> messages(all.size());
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (!messages[rank].ParseFromString(all[rank])) return UnreadableMessage(rank);
    }
    return messages;
  }

  StatusOr<bool> AnnounceTo(Collective& group, Intent intent, bool has_passes);
  StatusOr<std::vector<std::string>> GatherBytes(Collective& group, std::string_view mine);
  StatusOr<std::vector<std::string>> GatherThrough(std::span<char> scratch, Collective& group,
                                                   std::string_view mine);

  JobContext& context_;
  Owned scratch_;
  std::map<const Collective*, uint64_t> rounds_;  // The all-gathers so far.
  const volatile int* abandoned_ = nullptr;
  bool gave_up_ = false;  // The last announcement was that of an abandoned call, and met another.
};

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_RANK_EXCHANGE_H_
