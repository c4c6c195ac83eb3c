// The arithmetic of a step on one chunk. Any number of threads may call these at once, each for
// another block. They cannot fail.
#ifndef SERVER_SHARD_CHUNK_UPDATE_H_
#define SERVER_SHARD_CHUNK_UPDATE_H_

#include <cstdint>

#include "kernels/update_rules.h"
#include "server/shard/block_loop.h"
#include "server/shard/step_log.h"

namespace offloadd {

// Applies `step` to chunk `index`, whose block is in `pages`, and returns the sum of the squares of
// the changes to its master.
//
// On a page that is in place, it also puts the new weights in the slot. If a kill cuts it short,
// the same call finishes the work from the block's undo record. On a copy it leaves the slot as it
// is, since the gradient is needed again if the copy is never kept.
double UpdateChunk(const UpdateRule& rule, const CommittedStep& step, const Layout& layout,
                   int64_t index, const Pages& pages);

// Puts the chunk's master in its slot, rounded as an update rounds it.
void CopyWeightsToSlot(const Layout& layout, const Chunk& chunk, const Page& state);

}  // namespace offloadd

#endif  // SERVER_SHARD_CHUNK_UPDATE_H_
