// Reads and writes that complete later: through io_uring, or on a few threads.
#ifndef STORAGE_IO_IO_H_
#define STORAGE_IO_IO_H_

#include <functional>
#include <memory>

#include "base/status.h"

namespace offloadd {

struct Transfer {
  bool write = false;
  int fd = -1;
  char* data = nullptr;
  int64_t size = 0;
  int64_t offset = 0;
};

// Thread-safe. Callers bound how many transfers they start, and wait for all before it goes.
class Io {
 public:
  // Runs on the Io's own thread, so it must be quick.
  using Done = std::function<void(int64_t result)>;

  virtual ~Io() = default;

  // Moves all the bytes. The result is 0 or an errno, which is ENODATA if the file ends early.
  void Start(Transfer transfer, Done done);

 protected:
  // One system call's worth. The result is a count of bytes, or minus an errno.
  virtual void Submit(const Transfer& transfer, Done done) = 0;
};

// Both throw std::system_error if their threads cannot start.
StatusOr<std::unique_ptr<Io>> NewRingIo();
std::unique_ptr<Io> NewThreadIo();

}  // namespace offloadd

#endif  // STORAGE_IO_IO_H_
