// What an optimizer keeps for each weight: a list of planes, each with a name and an encoding.
//
// The stores, the undo record, checkpoints, inspection and `offloadctl plan` all take their sizes
// and names from a schema. kernels/update_rules.h gives the schema of each update rule.
#ifndef KERNELS_STATE_SCHEMA_H_
#define KERNELS_STATE_SCHEMA_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace offloadd {

// How one element of a plane is stored. Bytes that are all zero stand for the value zero.
struct Encoding {
  constexpr bool operator==(const Encoding&) const = default;

  std::string_view name;  // The dtype of the plane's files in a checkpoint, as safetensors has it.
  int64_t element_bytes;
};

inline constexpr Encoding kFloat32Encoding = {"F32", 4};

// An array with one element for each weight.
struct Plane {
  const char* name;  // Inspection shows it and checkpoint files bear it, so it never changes.
  Encoding encoding = kFloat32Encoding;
};

inline constexpr int kMaxPlanes = 6;

// The address of one element in each plane of a schema. The entries after those are null.
using PlanePointers = std::array<void*, kMaxPlanes>;

// An immutable view of up to kMaxPlanes planes, which must outlive it. It is cheap to copy.
class StateSchema {
 public:
  constexpr StateSchema() = default;
  template <size_t kCount>
  constexpr explicit StateSchema(const Plane (&planes)[kCount]) : planes_(planes) {
    static_assert(kCount <= kMaxPlanes);
  }
  constexpr StateSchema(const Plane* planes, size_t count) : planes_(planes, count) {}

  constexpr int size() const { return static_cast<int>(planes_.size()); }
  constexpr const Plane& operator[](int plane) const { return planes_[plane]; }
  constexpr auto begin() const { return planes_.begin(); }
  constexpr auto end() const { return planes_.end(); }

  // The index of the plane with this name, or -1.
  constexpr int Find(std::string_view name) const {
    for (int plane = 0; plane < size(); ++plane) {
      if (name == planes_[plane].name) return plane;
    }
    return -1;
  }

  // What one weight takes in one plane, in the planes before that one, and in all planes.
  constexpr int64_t BytesIn(int plane) const { return planes_[plane].encoding.element_bytes; }
  constexpr int64_t BytesBefore(int plane) const {
    int64_t bytes = 0;
    for (int earlier = 0; earlier < plane; ++earlier) bytes += BytesIn(earlier);
    return bytes;
  }
  constexpr int64_t element_bytes() const { return BytesBefore(size()); }

  // The starts of planes that follow each other from `data` on, with `stride` elements each.
  PlanePointers Locate(char* data, int64_t stride) const {
    PlanePointers pointers = {};
    for (int plane = 0; plane < size(); ++plane) {
      pointers[plane] = data + BytesBefore(plane) * stride;
    }
    return pointers;
  }

  // The addresses that lie `elements` further on in each plane.
  PlanePointers Advance(PlanePointers pointers, int64_t elements) const {
    for (int plane = 0; plane < size(); ++plane) {
      pointers[plane] = static_cast<char*>(pointers[plane]) + elements * BytesIn(plane);
    }
    return pointers;
  }

 private:
  std::span<const Plane> planes_;
};

// The accumulator, which sums gradients over backward passes in a store of its own.
inline constexpr Plane kGradientSumPlanes[] = {{"gradient_sum"}};
inline constexpr StateSchema kGradientSumSchema(kGradientSumPlanes);

}  // namespace offloadd

#endif  // KERNELS_STATE_SCHEMA_H_
