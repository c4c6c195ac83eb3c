// One pass over some blocks of a shard, whatever stores they are in.
#ifndef SERVER_SHARD_BLOCK_LOOP_H_
#define SERVER_SHARD_BLOCK_LOOP_H_

#include "server/shard/extent.h"

namespace offloadd {

struct Pages {
  Page state;  // The planes of the rule's schema.
  Page sums;
};

struct Sweep {
  enum class Use : char { kNone, kRead, kChange, kReplace };

  // At most one of the two is changed or replaced.
  struct Stop {
    int64_t block;
    Use state = Use::kNone;
    Use sums = Use::kNone;
  };
  using Action = std::function<void(int64_t stop, const Block& block, const Pages& pages)>;

  std::vector<Stop> stops;  // Ascending.
  Action work;

  // Unless zero, it names the change. `work` is left out for a copy that already has it.
  int64_t stamp = 0;

  // If set, runs once the change is safe in the store.
  Action kept;
};

// A task for each stop, none of them allowed yet. `layout` must stay as it is until all are over.
std::shared_ptr<Work> WorkOf(const Layout& layout, Sweep sweep);

}  // namespace offloadd

#endif  // SERVER_SHARD_BLOCK_LOOP_H_
