#ifndef SERVER_SHARD_OPEN_LOAD_H_
#define SERVER_SHARD_OPEN_LOAD_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "server/shard/shard_root.h"

namespace offloadd {

// The record of a load that has begun and not ended, if there is one. It outlives the trainer and
// the daemon, so that the next trainer can make the load again. This class owns its memfd.
//
// One thread at a time. A failure changes nothing.
class OpenLoad {
 public:
  // `root` outlives it.
  explicit OpenLoad(const ShardRoot& root) : root_(root) {}

  // Takes up what an earlier daemon left.
  Status Recover();

  bool exists() const { return region_.size() != 0; }
  Status CheckNone() const;

  // False, zero and empty if there is none.
  bool has_written() const { return exists() && record().written != 0; }
  int64_t extents() const { return exists() ? record().extents : 0; }
  std::string_view folder() const;

  // On a load that is open already, this replaces the two arguments and keeps has_written().
  Status Begin(const std::string& folder, int64_t extents);

  // Call it before each change to the state, so that no kill leaves a change that it does not show.
  void NoteWrite();

  void End();

 private:
  LoadRecord& record() const { return *region_.At<LoadRecord>(0); }
  int64_t& id() const { return root_.record().since_3.open_load_id; }

  const ShardRoot& root_;
  KeptRegion region_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_OPEN_LOAD_H_
