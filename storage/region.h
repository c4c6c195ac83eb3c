#ifndef STORAGE_REGION_H_
#define STORAGE_REGION_H_

#include <cstdint>

#include "proto/handles.h"

namespace offloadd {

// A mapped memfd, zero at first, whose size is sealed so that no holder can make an access fault.
class Region {
 public:
  Region() = default;

  // Takes no memory until the pages are touched.
  static StatusOr<Region> Create(const char* name, int64_t bytes);

  // Backs the pages of [offset, offset + bytes) now, so that a shortage is an error here and not a
  // stall or a signal in a step. `offset` is a multiple of kHugePageBytes. Thread-safe.
  Status Populate(int64_t offset, int64_t bytes) const;

  template <typename T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(mapping_.data() + offset);
  }
  int64_t size() const { return mapping_.size(); }
  int fd() const { return fd_.get(); }

 private:
  UniqueFd fd_;
  Mapping mapping_;
};

}  // namespace offloadd

#endif  // STORAGE_REGION_H_
