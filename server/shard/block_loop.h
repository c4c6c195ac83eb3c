// A parallel loop over some blocks of a shard, whatever stores they are in.
#ifndef SERVER_SHARD_BLOCK_LOOP_H_
#define SERVER_SHARD_BLOCK_LOOP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "server/shard/extent.h"

namespace offloadd {

// One block in memory. A page that its item does not use is empty.
struct Pages {
  Page state;  // The planes of the state.
  Page sums;   // The fp32 sum of the gradients.
};

// Describes a loop. Its functions run on several threads at once, each on another block.
struct BlockLoop {
  enum class Use : char { kNone, kRead, kChange, kReplace };

  // One block, and what is done with its two pages. At most one of them is changed or replaced.
  struct Item {
    int64_t block;
    Use state = Use::kNone;
    Use sums = Use::kNone;
  };
  using Function = std::function<void(int64_t item, const Block& block, const Pages& pages)>;

  bool EndsWith(int64_t block) const { return !items.empty() && items.back().block == block; }

  std::vector<Item> items;  // Their blocks ascend.
  Function body;

  // Unless zero, it names the change, and a store that works on copies keeps it with the block.
  // `body` is left out for a copy that already has it, so a loop can be repeated after a kill.
  int64_t stamp = 0;

  // If set, runs once the change is safe in the store, even where `body` was left out.
  Function after_keep;
};

// A task for each item, none of them allowed yet. `layout` must stay as it is until all are over.
// The failure of one block does not stop the others.
std::shared_ptr<Work> WorkOf(const Layout& layout, BlockLoop loop);

// Runs the loop to its end. One that changes the state goes through Leases::StartChange instead.
Status RunLoop(Pool& pool, const Layout& layout, BlockLoop loop);

}  // namespace offloadd

#endif  // SERVER_SHARD_BLOCK_LOOP_H_
