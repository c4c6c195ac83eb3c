#ifndef STORAGE_STATE_DISK_STORE_H_
#define STORAGE_STATE_DISK_STORE_H_

#include <condition_variable>
#include <deque>
#include <vector>

#include "storage/state/disk.h"

namespace offloadd {

// Blocks pass through a fixed set of buffers in the order asked for, so that some are being read
// while others are worked on or written. A block is never overwritten: its new version goes to a
// spare slot, and then its place is switched with one store.
class DiskStore final : public Store {
 public:
  DiskStore(Disk& disk, StoreShape shape, UniqueFd fd, BlockPlace* places, char* buffers,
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

  void ServeWaiters();  // Needs the mutex.
  void Fill(Buffer& buffer, Waiter waiter);
  void Hand(Buffer& buffer, const Status& status, const Loaded& then);
  void Release(Buffer& buffer);
  Transfer TransferOf(const Buffer& buffer, bool write, int64_t slot) const;
  uint64_t ChecksumOf(const Buffer& buffer, int64_t stamp) const;
  Status Failure(const char* verb, int64_t block, const std::string& why) const;

  Disk& disk_;
  const StoreShape shape_;
  const UniqueFd fd_;
  BlockPlace* const places_;  // An entry is guarded by its block's buffer being busy.
  const uint64_t seed_;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::vector<Buffer> buffers_;
  std::deque<Waiter> waiters_;  // At most one for each block of each pass.
  std::deque<int64_t> spare_slots_;
  int64_t releases_ = 0;
};

}  // namespace offloadd

#endif  // STORAGE_STATE_DISK_STORE_H_
