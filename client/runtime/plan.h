// How tensors are laid into buckets, and which part of each bucket this rank owns.
#ifndef CLIENT_RUNTIME_PLAN_H_
#define CLIENT_RUNTIME_PLAN_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/transport/transport.h"
#include "proto/selection.h"

namespace offloadd {

// Elements, counted from the start of a piece or a tensor.
struct Share {
  int64_t offset = 0;
  int64_t count = 0;
};

struct TensorSpec {
  const std::string& name() const { return description.name(); }
  DType dtype() const { return static_cast<DType>(description.dtype()); }
  DType slot_dtype() const { return static_cast<DType>(description.slot_dtype()); }
  int64_t first_element() const { return part ? part->offset : 0; }
  StatusOr<Selection> selection() const { return Selection::Of(description, ranges); }
  bool is_empty() const {  // On this rank.
    return part ? part->count == 0 : std::ranges::count(description.shape(), 0) > 0;
  }
  char* WeightsAt(int64_t element) const {
    return static_cast<char*>(weights) + element * SizeOf(dtype());
  }

  wire::Tensor description;
  void* weights = nullptr;
  std::optional<Share> part;  // Of a presharded tensor. The plan lays out nothing else of it.
  bool sharded = false;       // OFFLOAD_SHARDED
  bool duplicate = false;     // OFFLOAD_DUPLICATE
  int64_t first_piece = 0, end_piece = 0;  // Set by the plan.
  std::vector<int64_t> ranges;             // They select the elements that `part` counts.
};

// One flag for each tensor or bucket, 0 or 1, ready to be sent as bytes.
using Flags = std::string;

inline bool AnySet(const Flags& flags) { return flags.find('\1') != Flags::npos; }

// Sets each of `flags` that is set in `others`.
inline void JoinFlags(Flags& flags, const Flags& others) {
  const size_t count = std::min(flags.size(), others.size());
  for (size_t i = 0; i < count; ++i) flags[i] = static_cast<char>(flags[i] | others[i]);
}

// The part of one tensor that lies in one bucket.
struct Piece {
  int64_t tensor, tensor_offset;
  int64_t bucket, bucket_offset;
  int64_t count;
  int64_t segment = -1;  // The daemon's number for this rank's share, if it has one.
};

// What one collective carries: as many equal slices as there are ranks.
struct Bucket {
  DType dtype;
  int64_t slice_elements = 0;
  SlotRange slice;              // This rank's, in the daemon.
  std::vector<int64_t> pieces;  // Ascending.
};

// This rank's shares of consecutive pieces of one bucket.
struct Run {
  int64_t first_segment = 0, end_segment = 0;
  SlotRange slots;
  int64_t window_offset = 0;  // Bytes from the start of the slice.
  int64_t buffer_offset = 0;  // Bytes from the start of the bucket.
};

// Ranks that append the same tensors get the same buckets, in the order of their first tensors.
//
// It borrows the tensors' weights. Any thread may read it, and it changes only while no bucket is
// on its way.
class Plan {
 public:
  // Keeps the slices and pieces of 16-bit types aligned for 32-byte loads.
  static constexpr int64_t kAlignment = 16;

  Plan(int rank, int world_size, int64_t bucket_elements);

  // Lays `tensors` into new buckets, and describes this rank's share to the daemon. A failure
  // changes nothing.
  Status Append(std::vector<TensorSpec> tensors, wire::Add& add);
  void UndoAppend();

  int slices() const { return world_size_; }  // In each bucket.
  int64_t bucket_elements() const { return bucket_elements_; }
  void set_bucket_elements(int64_t elements) { bucket_elements_ = elements; }  // While it is empty.
  int64_t tensor_count() const { return std::ssize(tensors_); }
  const TensorSpec& tensor(int64_t index) const { return tensors_[index]; }
  const std::vector<TensorSpec>& tensors() const { return tensors_; }
  void set_weights(int64_t tensor, void* weights) { tensors_[tensor].weights = weights; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  int64_t segment_count() const { return segments_; }
  int64_t group_count() const;
  int64_t largest_slice_bytes() const;

  std::span<const Piece> PiecesOf(int64_t tensor) const;
  Share ShareOf(const Piece& piece, int rank) const;
  Share MyShareOf(const Piece& piece) const { return ShareOf(piece, rank_); }

  // Joins this rank's shares of the `chosen` pieces of a bucket into as few runs as possible.
  std::vector<Run> Runs(const Bucket& bucket, absl::FunctionRef<bool(int64_t piece)> chosen) const;

 private:
  Status CheckNew(const std::vector<TensorSpec>& tensors, std::vector<int64_t>& sizes) const;
  void PlaceSlices(wire::Add& add);

  struct Mark {
    size_t tensors, pieces, buckets;
    int64_t segments;
  };
  const int rank_, world_size_;
  int64_t bucket_elements_;
  std::vector<TensorSpec> tensors_;
  std::vector<Piece> pieces_;
  std::vector<Bucket> buckets_;
  int64_t segments_ = 0;
  std::vector<Mark> extents_;  // The sizes before each Append.
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_PLAN_H_
