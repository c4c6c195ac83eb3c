#ifndef STORAGE_STATE_REGION_H_
#define STORAGE_STATE_REGION_H_

#include <atomic>
#include <cstdint>

#include "base/handles.h"

namespace offloadd {

// Stores after all earlier writes and before all later ones, as seen after a kill.
inline void Publish(int64_t& field, int64_t value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref<int64_t>(field).store(value, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// For EFBIG. The limit on the size of files also holds for shared memory.
Status OverFileSizeLimit(int64_t bytes);

// A mapped memfd, zero at first, whose size is sealed so that no holder can make an access fault.
// It owns the descriptor and the mapping. Its users order their own accesses to the bytes.
class Region {
 public:
  Region() = default;

  // Takes no memory until the pages are touched.
  static StatusOr<Region> Create(const char* name, int64_t bytes);

  // Maps one that an earlier process created.
  static StatusOr<Region> Adopt(UniqueFd fd);

  // Backs the pages of [offset, offset + bytes) now, so that a shortage is an error here and not a
  // stall or a signal in a step. `offset` is a multiple of kHugePageBytes. Thread-safe.
  Status Populate(int64_t offset, int64_t bytes) const;

  // Backs the huge page at `offset` as one, if the system allows.
  bool Collapse(int64_t offset) const;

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

#endif  // STORAGE_STATE_REGION_H_
