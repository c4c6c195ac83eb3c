// The arithmetic of a step on one chunk. Any number of threads may call these at once, each for
// another block. They cannot fail.
#ifndef SERVER_SHARD_CHUNK_UPDATE_H_
#define SERVER_SHARD_CHUNK_UPDATE_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/update.h"
#include "server/shard/block_loop.h"
#include "server/shard/step_log.h"

namespace offloadd {

// For the tensor's step number `steps`, with the groups of `settings` and this scale.
UpdateSettings SettingsFor(const UpdateRule& rule, const wire::Prepare& settings, double scale,
                           const Tensor& tensor, int64_t steps);
UpdateSettings SettingsFor(const UpdateRule& rule, const CommittedStep& step, const Tensor& tensor);

// The chunk's planes and its slot, and its sums if `pages` has any. The result lasts until this
// thread's next call.
UpdateArrays ArraysOf(const UpdateRule& rule, const Layout& layout, const Chunk& chunk,
                      const Pages& pages);

// Applies `step` to chunk `index`, and returns the sum of the squares of the changes to its master.
// For a tensor that the step leaves out, it only advances the average.
//
// If the page is in place and a kill cuts it short, the same call finishes the work from the
// block's undo record. On a copy it leaves the slot as it is, since the gradient is needed again if
// the copy is never kept.
double UpdateChunk(const UpdateRule& rule, const CommittedStep& step, const Layout& layout,
                   int64_t index, UpdateArrays arrays, bool in_place);

// Puts the chunk's master, or its average, in its slot, rounded as an update rounds it.
void CopyWeightsToSlot(const UpdateRule& rule, const Layout& layout, const Chunk& chunk,
                       const Page& state, bool average = false);

// Calls `visit` with each part of a range of one state as fp32, and with the part's offset in the
// range. `at` is in the block. With `changes`, what it leaves in the values is encoded again.
void VisitDecoded(const UpdateRule& rule, int state, const Page& page, int64_t at, int64_t count,
                  bool changes,
                  absl::FunctionRef<void(std::span<float> values, int64_t offset)> visit);

}  // namespace offloadd

#endif  // SERVER_SHARD_CHUNK_UPDATE_H_
