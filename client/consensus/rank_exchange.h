// Small exchanges of host data between ranks, carried by the device's all-gather.
#ifndef CLIENT_CONSENSUS_RANK_EXCHANGE_H_
#define CLIENT_CONSENSUS_RANK_EXCHANGE_H_

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "client/runtime/job_context.h"

namespace offloadd {

template <typename T>
void AppendBytes(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Takes a T from the front of `bytes`. If they are too few it throws, which ends the job.
template <typename T>
T TakeBytes(std::string_view& bytes) {
  T value;
  if (bytes.size() < sizeof value) throw std::length_error("another rank's message is too short");
  memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

// Every method is collective over `group`, and gives all its ranks the same answer.
class Council {
 public:
  // Device memory, taken only if there are other ranks.
  static constexpr int64_t kScratchBytes = 1 << 20;

  explicit Council(Rig& rig) : rig_(rig) {}
  Status Start();

  // Each rank's bytes, in rank order. Gather needs them equally long; GatherUneven takes two
  // rounds.
  StatusOr<std::vector<std::string>> Gather(Collective& group, std::string_view mine);
  StatusOr<std::vector<std::string>> GatherUneven(Collective& group, std::string mine);

  // Gather for long messages, through the bucket buffers, which must be free.
  StatusOr<std::vector<std::string>> GatherInBuffers(Collective& group, std::string_view mine);

  // Returns `mine` if it is a failure, else the first other rank's failure with that rank named.
  Status Agree(Collective& group, const Status& mine);

  // A random number that the data-parallel ranks share.
  StatusOr<uint64_t> DrawId();

  // These two span both groups. GatherAll is indexed by model-parallel and then data-parallel rank.
  using Grid = std::vector<std::vector<std::string>>;
  StatusOr<Grid> GatherAll(std::string mine);
  Status AgreeAll(const Status& mine) { return Agree(rig_.model(), Agree(rig_.data(), mine)); }

  // Comes before each series of data-parallel collectives. Ranks that mean to do different things
  // get an error here, instead of collectives that do not match. Returns whether any rank begins a
  // pass, which the ranks that are stepping must then join. `has_passes`: the step has had one
  // before.
  enum class Intent : char { kPass, kStep, kRead, kAdd, kSave, kLoad };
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
  StatusOr<bool> AnnounceTo(Collective& group, Intent intent, bool has_passes);
  StatusOr<std::vector<std::string>> GatherThrough(std::span<char> scratch, Collective& group,
                                                   std::string_view mine);

  Rig& rig_;
  Owned scratch_;
  std::map<const Collective*, uint64_t> rounds_;  // The all-gathers so far.
  const volatile int* abandoned_ = nullptr;
  bool gave_up_ = false;  // The last announcement was that of an abandoned call, and met another.
};

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_RANK_EXCHANGE_H_
