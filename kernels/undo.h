// The record that lets an in-place kernel be resumed after its process was killed.
#ifndef KERNELS_UNDO_H_
#define KERNELS_UNDO_H_

#include <cstdint>

#include "kernels/state_schema.h"

namespace offloadd {

// The elements of a tile. UpdateTileElements gives fewer for a wide schema.
inline constexpr int64_t kTileElements = 32;

// A kernel works in tiles. Before it overwrites tile t it copies the old values to `saved[t % 2]`
// and then sets `tiles_begun` to t + 1. So whenever it stops, tiles before the last one begun are
// whole, later ones are untouched, and the last one can be restored.
//
// Set `tiles_begun` to zero before new work. Calling the kernel again with the same arguments and
// the record as it was left finishes the work, with the bits of an undisturbed call.
//
// A record serves one thread at a time. It lives in memory that a newer daemon takes over, so its
// layout is fixed, whatever the schema.
struct alignas(64) UndoRecord {
  struct Tile {
    char state[12 * kTileElements];  // The tile's part of each plane, one after another.
    float gradient[kTileElements];   // The accumulator, or bytes of the slot and the spare.
  };
  Tile saved[2];
  int64_t tiles_begun;
};
static_assert(sizeof(UndoRecord::Tile) == 512 && sizeof(UndoRecord) == 1088);

// An update halves its tiles where whole ones would not fit in the record.
constexpr int64_t UpdateTileElements(StateSchema schema) {
  const bool fits =
      schema.element_bytes() * kTileElements <= int64_t{sizeof UndoRecord::Tile::state};
  return fits ? kTileElements : kTileElements / 2;
}
static_assert(kMaxPlanes * sizeof(float) * kTileElements / 2 <= sizeof UndoRecord::Tile::state);

}  // namespace offloadd

#endif  // KERNELS_UNDO_H_
