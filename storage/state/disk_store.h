#ifndef STORAGE_STATE_DISK_STORE_H_
#define STORAGE_STATE_DISK_STORE_H_

#include <deque>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "storage/state/disk.h"

namespace offloadd {

// Blocks pass through a fixed set of buffers in the order asked for, so that some are being read
// while others are worked on or written. A block is never overwritten: its new version goes to a
// spare slot, and then its place is switched with one store.
//
// Thread-safe. Disk::OpenStore makes it, and it owns only its descriptor. Destroying it waits until
// every page is let go. After a failed write the block keeps its earlier version.
class DiskStore final : public Store {
 public:
  DiskStore(Disk& disk, Io& io, StoreShape shape, UniqueFd fd, BlockPlace* places, char* buffers,
            uint64_t seed);
  ~DiskStore() override;

  void Load(int64_t block, bool contents, Loaded then) override;
  void Keep(int64_t block, const Page& page, int64_t stamp, Kept then) override;
  void ReadAhead(int64_t first) override;

 private:
  struct Buffer {
    char* data = nullptr;
    int64_t block = -1;  // The one that it is being used for, or last was.
    bool valid = false;  // It holds that block's current version.
    bool busy = false;
    int64_t released = 0;
  };
  struct Waiter {
    int64_t block;
    bool contents;
    Loaded then;
  };

  void ServeWaiters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Fill(Buffer& buffer, Waiter waiter);
  void Hand(Buffer& buffer, const Status& status, const Loaded& then);
  void Release(Buffer& buffer);
  Transfer TransferOf(const Buffer& buffer, bool write, int64_t slot) const;
  uint64_t ChecksumOf(const Buffer& buffer, int64_t stamp) const;
  Status Failure(const char* verb, int64_t block, const std::string& why) const;

  Disk& disk_;
  Io& io_;
  const StoreShape shape_;
  const UniqueFd fd_;
  BlockPlace* const places_;  // An entry is guarded by its block's buffer being busy.
  const uint64_t seed_;

  absl::Mutex mutex_;
  // Whoever has made a buffer busy uses its `data` and `valid` without the lock.
  std::vector<Buffer> buffers_ ABSL_GUARDED_BY(mutex_);
  std::deque<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);  // At most one for each block of each pass.
  std::deque<int64_t> spare_slots_ ABSL_GUARDED_BY(mutex_);
  int64_t releases_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace offloadd

#endif  // STORAGE_STATE_DISK_STORE_H_
