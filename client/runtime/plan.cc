#include "client/runtime/plan.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {

Plan::Plan(int rank, int world_size, int64_t bucket_elements)
    : rank_(rank),
      world_size_(world_size),
      bucket_elements_(RoundUp(bucket_elements, kAlignment * world_size)) {}

Status Plan::CheckNew(const std::vector<TensorSpec>& tensors, std::vector<int64_t>& sizes) const {
  std::unordered_set<std::string_view> names;
  for (const TensorSpec& tensor : tensors_) names.insert(tensor.name());
  int64_t most_pieces = std::ssize(pieces_);
  for (const TensorSpec& tensor : tensors) {
    ASSIGN_OR_RETURN(int64_t size, CheckTensor(tensor.description));
    if (tensor.part) size = tensor.part->count;
    if (!names.insert(tensor.name()).second)
      return Invalid("two tensors are named ", Quoted(tensor.name()));
    sizes.push_back(size);
    most_pieces += size / bucket_elements_ + 2;
    if (std::ssize(names) > kMaxTensors) return Invalid("a job may have ", kMaxTensors, " tensors");
    if (most_pieces > kMaxSegments) {
      return Invalid("buckets of ", bucket_elements_, " elements would cut the tensors into over ",
                     kMaxSegments, " pieces: use larger ones");
    }
  }
  return {};
}

Status Plan::Append(std::vector<TensorSpec> tensors, wire::Add& add) {
  std::vector<int64_t> sizes;
  RETURN_IF_ERROR(CheckNew(tensors, sizes));
  extents_.push_back({tensors_.size(), pieces_.size(), buckets_.size(), segments_});

  struct Filling {
    int64_t bucket = -1;
    int64_t used = 0;
  };
  std::map<DType, Filling> filling;
  for (size_t i = 0; i < tensors.size(); ++i) {
    TensorSpec& tensor = tensors[i];
    Filling& open = filling[tensor.slot_dtype()];
    tensor.first_piece = std::ssize(pieces_);
    for (int64_t at = 0; at < sizes[i];) {
      if (open.bucket < 0 || open.used == bucket_elements_) {
        open = {std::ssize(buckets_), 0};
        buckets_.push_back({tensor.slot_dtype()});
      }
      const int64_t count = std::min(sizes[i] - at, bucket_elements_ - open.used);
      Bucket& bucket = buckets_[open.bucket];
      bucket.pieces.push_back(std::ssize(pieces_));
      pieces_.push_back({tensor_count(), at, open.bucket, open.used, count});
      open.used += RoundUp(count, kAlignment);
      bucket.slice_elements = RoundUp(open.used, kAlignment * world_size_) / world_size_;
      at += count;
    }
    tensor.end_piece = std::ssize(pieces_);
    *add.add_tensors() = tensor.description;
    tensors_.push_back(std::move(tensor));
  }
  PlaceSlices(add);
  if (static_cast<int64_t>(add.ByteSizeLong()) > kMaxMessageBytes - 16) {
    UndoAppend();
    return Invalid("the tensors' names and shapes take over ", FormatBytes(kMaxMessageBytes));
  }
  return {};
}

void Plan::PlaceSlices(wire::Add& add) {
  int64_t end = 0;
  for (Bucket& bucket : std::span(buckets_).subspan(extents_.back().buckets)) {
    const int64_t size = SizeOf(bucket.dtype);
    bucket.slice = {static_cast<int>(extents_.size() - 1), RoundUp(end, 64),
                    bucket.slice_elements * size};
    end = bucket.slice.offset + bucket.slice.bytes;
    for (const int64_t index : bucket.pieces) {
      Piece& piece = pieces_[index];
      const Share mine = MyShareOf(piece);
      if (mine.count == 0) continue;
      piece.segment = segments_++;
      wire::Segment& segment = *add.add_segments();
      segment.set_tensor(piece.tensor);
      segment.set_offset(tensors_[piece.tensor].first_element() + piece.tensor_offset +
                         mine.offset);
      segment.set_count(mine.count);
      for (const int64_t number : tensors_[piece.tensor].ranges) segment.add_ranges(number);
      segment.set_slot_offset(bucket.slice.offset +
                              (piece.bucket_offset + mine.offset - rank_ * bucket.slice_elements) *
                                  size);
    }
  }
  add.set_exchange_bytes(end);
  add.set_number(std::ssize(extents_));
}

void Plan::UndoAppend() {
  const Mark mark = extents_.back();
  extents_.pop_back();
  tensors_.resize(mark.tensors);
  pieces_.resize(mark.pieces);
  buckets_.resize(mark.buckets);
  segments_ = mark.segments;
}

int64_t Plan::group_count() const {
  int64_t count = 0;
  for (const TensorSpec& t : tensors_) count = std::max<int64_t>(count, t.description.group() + 1);
  return count;
}

int64_t Plan::largest_slice_bytes() const {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_) bytes = std::max(bytes, bucket.slice.bytes);
  return bytes;
}

std::span<const Piece> Plan::PiecesOf(int64_t tensor) const {
  const TensorSpec& spec = tensors_[tensor];
  return std::span(pieces_).subspan(spec.first_piece, spec.end_piece - spec.first_piece);
}

Share Plan::ShareOf(const Piece& piece, int rank) const {
  const int64_t slice = buckets_[piece.bucket].slice_elements;
  const int64_t begin = std::clamp<int64_t>(rank * slice - piece.bucket_offset, 0, piece.count);
  const int64_t end = std::clamp<int64_t>((rank + 1) * slice - piece.bucket_offset, 0, piece.count);
  return {begin, end - begin};
}

std::vector<Run> Plan::Runs(const Bucket& bucket, absl::FunctionRef<bool(int64_t)> chosen) const {
  std::vector<Run> runs;
  const int64_t size = SizeOf(bucket.dtype);
  for (const int64_t index : bucket.pieces) {
    const Piece& piece = pieces_[index];
    if (piece.segment < 0 || !chosen(index)) continue;
    const Share mine = MyShareOf(piece);
    const int64_t start = (piece.bucket_offset + mine.offset) * size;
    if (runs.empty() || runs.back().end_segment != piece.segment) {
      const int64_t in_slice = start - rank_ * bucket.slice.bytes;
      runs.push_back({piece.segment,
                      0,
                      {bucket.slice.extent, bucket.slice.offset + in_slice, 0},
                      in_slice,
                      start});
    }
    runs.back().end_segment = piece.segment + 1;
    runs.back().slots.bytes = start + mine.count * size - runs.back().buffer_offset;
  }
  return runs;
}

}  // namespace offloadd
