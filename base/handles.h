// Owners of file descriptors and mappings.
#ifndef BASE_HANDLES_H_
#define BASE_HANDLES_H_

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "base/status.h"

namespace offloadd {

inline constexpr int64_t kHugePageBytes = 2 << 20;

constexpr int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// At least one page, since nothing smaller can be mapped or pinned.
inline int64_t WholePages(int64_t bytes) { return RoundUp(bytes > 0 ? bytes : 1, getpagesize()); }

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (valid()) close(fd_);
  }
  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// A read-write mapping that core dumps and forked children do not get.
class Mapping {
 public:
  Mapping() = default;

  // Maps `fd` shared, or anonymous memory if it is -1. `size` is whole pages.
  static StatusOr<Mapping> Create(int fd, int64_t size) {
    // Huge pages need an aligned address, so reserve more and keep the aligned part.
    const int64_t slack = size < kHugePageBytes ? 0 : kHugePageBytes;
    void* reserved = mmap(nullptr, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return SystemError(errno, "cannot map ", size, " bytes");
    const int64_t before = slack == 0 ? 0 : -reinterpret_cast<intptr_t>(reserved) & (slack - 1);
    char* data = static_cast<char*>(reserved) + before;
    if (before > 0) munmap(reserved, before);
    if (slack > 0) munmap(data + size, slack - before);
    Mapping mapping;
    mapping.data_ = {data, Unmap{size}};
    const int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    if (mmap(data, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
      return SystemError(errno, "cannot map ", size, " bytes");
    }
    for (const int advice : {MADV_DONTDUMP, MADV_DONTFORK, MADV_HUGEPAGE})
      madvise(data, size, advice);
    return mapping;
  }

  char* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Unmap {
    void operator()(char* data) const { munmap(data, size); }
    int64_t size;
  };
  std::unique_ptr<char, Unmap> data_;
};

}  // namespace offloadd

#endif  // BASE_HANDLES_H_
