// The bookkeeping that a shard keeps in memfds beside its arrays. It holds offsets and no pointers,
// and each change takes effect with one aligned 8-byte store, so it is whole at every instant.
//
// Each field has one class that writes it, which is named below. That class says in which order its
// fields change, and why a kill between any two changes is safe.
//
// A newer daemon takes these over from a running older one. So any change here, in BlockPlace, in
// UndoRecord or in how a store lays out its values needs a new kLayoutVersion, and code that still
// reads the old one.
#ifndef SERVER_SHARD_RECORDS_H_
#define SERVER_SHARD_RECORDS_H_

#include <cstdint>

#include "kernels/undo.h"
#include "storage/state/disk.h"
#include "storage/state/region.h"

namespace offloadd {

// Index with the parity of a sequence number: a step writes its own half, and becomes current when
// ShardRecord::sequence does.
using ByParity = int64_t[2];

// Who trains the shard. Attachment writes it. An "id", here and below, is the number under which
// the DescriptorStore keeps a descriptor, or zero for none.
struct AttachmentRecord {
  int64_t owner;
  int64_t epoch;
  int64_t process_id;  // Of a pidfd for the trainer.
  int64_t left_at_ms;  // On the monotonic clock. Zero while there is a trainer.
  int64_t shares;      // The trainer may have the exchange buffers mapped.
  int64_t exposed;     // So may an earlier one.
};

// Followed by the serialized Open.
struct alignas(64) ShardRecord {
  // Up to version 3, an ExtentRecord has padding in the place of `spare_id`, and all state is fp32.
  // Version 2 has padding in the place of `since_3`. In version 1 the Open also names no algorithm.
  static constexpr int64_t kLayoutVersion = 4;
  int64_t layout_version;  // ShardRoot.
  AttachmentRecord attachment;
  int64_t open_bytes;  // ShardRoot.
  int64_t sequence;    // StepLog. The last step committed.
  int64_t finished;    // Updater. The last step whose update is over and whose slots were released.
  // These three hold while they equal sequence + 1, so that a commit clears them.
  int64_t prepared;     // StepLog. The next step may be committed.
  int64_t overwritten;  // StateIo. The state was written to, and no Restore has followed.
  int64_t merged;       // StateIo. The master has taken edits to the weights.

  int64_t restored;         // StateIo. A Restore has ended.
  int64_t accumulating;     // ExtentList. Every extent has its sums.
  int64_t deliveries;       // GradientIntake. The highest number seen.
  int64_t writes;           // StateIo. Grows with each change outside a step.
  int64_t first_extent_id;  // ExtentList.
  // StepLog writes these five.
  ByParity steps, skipped_steps;
  ByParity used_extents;  // Those that the step included. The others may lack their master.
  ByParity prepare_ids, commit_ids;
  struct {
    int64_t open_load_id;     // OpenLoad. Of a LoadRecord.
    int64_t last_load;        // StateIo. Restore.load_id.
    int64_t left_cleanly;     // StepLog. Holds while it equals sequence + 1.
    int64_t connection_lost;  // Attachment. A trainer over TCP has not come back yet.
  } since_3;
};
static_assert(sizeof(ShardRecord) == 256, "the Open follows at this offset in every version");

// A load that has begun and not ended. Followed by BeginLoad's folder. OpenLoad writes it.
struct LoadRecord {
  int64_t written;
  int64_t extents;
  int64_t folder_bytes;
};

// Where an Array keeps its values.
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
  int64_t spare_id;  // Of a SpareRecord.
};
static_assert(sizeof(ExtentRecord) == 128,
              "the BlockRecords follow at this offset in every version");

// Followed by a StageRecord for each chunk, and then by the forecasts' lists, which no later daemon
// reads. SpareMemory writes it.
struct alignas(64) SpareRecord {
  int64_t slots_id;
  uint64_t token;  // Tells these slots from any that the extent had before.
  int64_t required;
};

// How far a chunk has come on the way of the early update. LaggingState writes it.
struct StageRecord {
  enum Stage : int64_t {
    kMoved = 0,     // The step's gradient is in the spare slot, and every earlier step is applied.
    kReleased = 1,  // The step's weights have been put in the slot, from a forecast.
  };
  bool Is(int64_t sequence, Stage stage) const { return word == 2 * sequence + stage; }
  void Set(int64_t sequence, Stage stage) { Publish(word, 2 * sequence + stage); }
  int64_t word;
};

enum class SlotState : int64_t {
  kFree = 0,      // No gradient since the last step. The slot may hold weights.
  kGradient = 1,  // The slot holds the only gradient.
  kSummed = 2,    // The accumulator holds the sum, and the slot may be written again.
};

// A slot's state and the last delivery that it took, in one word so that they change together.
// GradientIntake writes it.
struct SlotRecord {
  SlotState state() const { return static_cast<SlotState>(word & 3); }
  int64_t delivery() const { return word >> 2; }
  void Set(SlotState state, int64_t delivery) {
    Publish(word, delivery << 2 | static_cast<int64_t>(state));
  }
  int64_t word;
};

struct ChunkRecord {
  double sum_squares;  // GradientIntake.
  int64_t summed;      // GradientIntake. The last delivery added in place to the accumulator.
  int64_t updated;     // Updater and LaggingState. The last sequence number applied.
};

// The change in place that a block is in the middle of.
struct BlockRecord {
  // Goes on with the same change if a kill has cut it short. `change` is zero while the rest is
  // reset, so the undo record of one change is never taken for that of another.
  UndoRecord& Begin(int64_t new_chunk, int64_t new_change) {
    if (chunk == new_chunk && change == new_change) return undo;
    Publish(change, 0);
    Publish(undo.tiles_begun, 0);
    Publish(chunk, new_chunk);
    Publish(change, new_change);
    return undo;
  }
  UndoRecord undo;
  int64_t chunk;
  // The sequence number of an update, minus the number of a delivery, or kMove plus the sequence
  // number of the step whose gradient is being moved to the spare slot.
  int64_t change;
  static constexpr int64_t kMove = int64_t{1} << 60;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_RECORDS_H_
