// The record that lets an in-place kernel be resumed after its process was killed.
#ifndef KERNELS_UNDO_H_
#define KERNELS_UNDO_H_

#include <cstdint>

namespace offloadd {

inline constexpr int64_t kTileElements = 32;

// A kernel works in tiles. Before it overwrites tile t it copies the old values to `saved[t % 2]`
// and then sets `tiles_begun` to t + 1. So whenever it stops, tiles before the last one begun are
// whole, later ones are untouched, and the last one can be restored.
//
// Set `tiles_begun` to zero before new work. Calling the kernel again with the same arguments and
// the record as it was left finishes the work, with the bits of an undisturbed call.
struct alignas(64) UndoRecord {
  struct Tile {
    float master[kTileElements];
    float exp_avg[kTileElements];
    float exp_avg_sq[kTileElements];
    float gradient[kTileElements];  // Raw bytes of the slot, or the accumulator.
  };
  Tile saved[2];
  int64_t tiles_begun;
};

}  // namespace offloadd

#endif  // KERNELS_UNDO_H_
