// A shard's tensors, segments, chunks and blocks. They point into their extents, and are numbered
// across the shard.
#ifndef SERVER_SHARD_LAYOUT_H_
#define SERVER_SHARD_LAYOUT_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/dtype.h"
#include "proto/selection.h"
#include "server/shard/records.h"

namespace offloadd {

class Extent;

struct Tensor {
  const wire::Tensor* description;
  int64_t* steps;  // ByParity.
};

struct Segment {
  Extent* extent;
  const wire::Segment* description;
  int64_t tensor;
  DType dtype;     // Of the slot.
  int64_t offset;  // In the tensor's Selection.
  int64_t count;
  int64_t slot_offset;  // Bytes into the extent's exchange buffer.
  int64_t store_offset;
  int64_t first_chunk, end_chunk;
  SlotRecord* record;
};

// The part of a segment that lies in one block.
struct Chunk {
  int64_t segment;
  int64_t offset;  // In the segment.
  int64_t count;
  int64_t block;
  int64_t at;  // In the block.
  ChunkRecord* record;
};

// The unit of storage and of work.
struct Block {
  Extent* extent;
  int64_t index;     // In the extent's stores.
  int64_t position;  // The elements of all chunks before it.
  int64_t first_chunk, end_chunk;
  BlockRecord* record;
};

// Plain data, which keeps its extents alive. One that a reader holds never changes.
struct Layout {
  Selection SelectionOf(const Segment& segment) const {
    return Selection::Of(*tensors[segment.tensor].description, *segment.description);
  }

  std::vector<std::shared_ptr<Extent>> extents;
  std::vector<Tensor> tensors;
  std::vector<Segment> segments;
  std::vector<Chunk> chunks;
  std::vector<Block> blocks;
  int64_t parameters = 0;
  int64_t groups = 0;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_LAYOUT_H_
