// The bookkeeping that a shard keeps in memfds beside its arrays. It holds offsets and no pointers,
// and each change takes effect with one aligned 8-byte store, so it is whole at every instant.
//
// A newer daemon takes these over from a running older one. So any change here, in BlockPlace, in
// UndoRecord or in how a store lays out its values needs a new kLayoutVersion, and code that still
// reads the old one.
#ifndef SERVER_SHARD_RECORDS_H_
#define SERVER_SHARD_RECORDS_H_

#include "kernels/undo.h"
#include "storage/state/disk.h"

namespace offloadd {

// Index with the parity of a sequence number: a step writes its own half, and becomes current when
// ShardRecord::sequence does.
using ByParity = int64_t[2];

// Who trains the shard. An "id" here and below is a number in the DescriptorStore, or zero.
struct TenancyRecord {
  int64_t owner;
  int64_t epoch;
  int64_t process_id;  // Of a pidfd for the trainer.
  int64_t left_at_ms;  // On the monotonic clock. Zero while there is a trainer.
  int64_t shares;      // The trainer may have the exchange buffers mapped.
  int64_t exposed;     // So may an earlier one.
};

// Followed by the serialized Open.
struct alignas(64) ShardRecord {
  // Version 2 has padding in the place of `since_3`. In version 1 the Open also names no algorithm.
  static constexpr int64_t kLayoutVersion = 3;
  int64_t layout_version;
  TenancyRecord tenancy;
  int64_t open_bytes;
  int64_t sequence;  // The last step committed.
  int64_t settled;   // The last step whose update is over and whose slots were released.
  // These three hold while they equal sequence + 1, so that a commit clears them.
  int64_t prepared;
  int64_t overwritten;  // The state has been written to, and no Restore has followed.
  int64_t merged;       // The master has taken edits to the weights.
  int64_t restored;
  int64_t accumulating;
  int64_t deliveries;
  int64_t writes;
  int64_t first_extent_id;
  ByParity steps, skipped_steps;
  ByParity used_extents;  // Those that the step included. The others may lack their master.
  ByParity prepare_ids, commit_ids;
  struct {
    int64_t open_load_id;  // Of a LoadRecord.
    int64_t last_load;     // Restore.load_id.
    int64_t left_cleanly;  // Holds while it equals sequence + 1.
    int64_t cut_off;       // The trainer's TCP connection was lost, and it has not come back.
  } since_3;
};
static_assert(sizeof(ShardRecord) == 256, "the Open follows at this offset in every version");

// A load that has begun and not ended. Followed by BeginLoad's folder.
struct LoadRecord {
  int64_t written;
  int64_t extents;
  int64_t folder_bytes;
};

struct ArrayRecord {
  int64_t ram_blocks;
  int64_t ram_id, file_id;
};

// Followed by a BlockRecord for each block, the BlockPlaces of the state and then of the sums, step
// counts ByParity for each tensor, the SlotRecords, the ChunkRecords, and the serialized Add.
struct alignas(64) ExtentRecord {
  int64_t next_id;
  int64_t exchange_id;
  ArrayRecord state;
  ArrayRecord sums;  // Counts only if the shard is accumulating.
  int64_t add_offset, add_bytes;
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

// The change in place that a block is in the middle of.
struct BlockRecord {
  // Goes on with the same change if a kill has cut it short.
  UndoRecord& Begin(int64_t new_chunk, int64_t new_ticket) {
    if (chunk == new_chunk && ticket == new_ticket) return undo;
    Publish(ticket, 0);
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

#endif  // SERVER_SHARD_RECORDS_H_
