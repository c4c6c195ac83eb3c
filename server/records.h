// The bookkeeping that a shard keeps in memfds beside its arrays. It holds offsets and no pointers,
// and each change takes effect with one aligned 8-byte store, so it is whole at every instant.
#ifndef SERVER_RECORDS_H_
#define SERVER_RECORDS_H_

#include <atomic>
#include <cstdint>

#include "kernels/undo.h"

namespace offloadd {

// Stores after all earlier writes and before all later ones, as seen after a kill.
inline void Publish(int64_t& field, int64_t value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref<int64_t>(field).store(value, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// Index with the parity of a sequence number: a step writes its own half, and becomes current when
// ShardRecord::sequence does.
using StepCount = int64_t[2];

struct alignas(64) ShardRecord {
  static constexpr int64_t kLayoutVersion = 1;
  int64_t layout_version;
  int64_t epoch;
  int64_t sequence;  // The last step committed.
  int64_t settled;   // The last step whose update is over and whose slots were released.
  StepCount steps;
  StepCount skipped_steps;
};

enum class SlotState : int64_t {
  kFree = 0,      // No gradient since the last step. The slot may hold weights.
  kGradient = 1,  // The slot holds the only gradient.
  kSummed = 2,    // The accumulator holds the sum, and the slot may be written again.
};

struct SlotRecord {
  SlotState state() const { return static_cast<SlotState>(word & 3); }
  int64_t delivery() const { return word >> 2; }
  void Set(SlotState state, int64_t delivery) {
    Publish(word, delivery << 2 | static_cast<int64_t>(state));
  }
  int64_t word;
};

struct ChunkRecord {
  double sum_squares;
  int64_t folded;   // The last delivery added to the accumulator.
  int64_t updated;  // The last sequence number applied.
};

// What one worker is in the middle of.
struct LaneRecord {
  UndoRecord& Begin(int64_t new_chunk, int64_t new_ticket) {
    Publish(undo.tiles_begun, 0);
    Publish(chunk, new_chunk);
    Publish(ticket, new_ticket);
    return undo;
  }
  UndoRecord undo;
  int64_t chunk;
  int64_t ticket;  // The sequence number of an update, or minus the delivery number of a fold.
};

}  // namespace offloadd

#endif  // SERVER_RECORDS_H_
