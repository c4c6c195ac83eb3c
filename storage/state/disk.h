// The folder that holds NVMe stores, and the threads that serve them.
#ifndef STORAGE_STATE_DISK_H_
#define STORAGE_STATE_DISK_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "storage/io/io.h"
#include "storage/state/store.h"

namespace offloadd {

// Where one block of a disk store is. All zero while it has never been written.
struct BlockPlace {
  struct Version {
    int64_t slot;
    uint64_t checksum;
    int64_t stamp;
  };
  const Version& current() const { return versions[writes & 1]; }

  Version versions[2];
  int64_t writes;
};

// Thread-safe. Outlives its stores.
//
// A store's file has no name, so jobs cannot collide, and the kernel frees it when the last
// descriptor closes, however the daemon ends. It is never synced: checkpoints cover power loss.
class Disk {
 public:
  // The unit of direct I/O, on any device.
  static constexpr int64_t kSector = 4096;

  // Runs a function on a worker, later.
  using Post = std::function<void(std::function<void()>)>;

  // `folder` may be empty, and then no file can be created.
  Disk(std::string folder, Post post) : folder_(std::move(folder)), post_(std::move(post)) {}

  const std::string& folder() const { return folder_; }

  // Creates the folder if need be, and checks that files can be made in it.
  Status Check();

  // Reserves all that a store of this shape will write. kResourceExhausted gives the figures.
  StatusOr<UniqueFd> CreateFile(StoreShape shape);

  static int64_t BufferBytes(StoreShape shape);
  static int64_t FileBytes(StoreShape shape) {
    return shape.blocks() * SlotBytes(shape) + BufferBytes(shape);
  }

  // `places` has an entry for each block, and together with the file it is the store: after a kill
  // at any moment the two can be opened again. `buffers` has BufferBytes(shape), in whole pages.
  // Both outlive the store. `seed` sets its checksums apart from other stores'.
  StatusOr<std::unique_ptr<Store>> OpenStore(StoreShape shape, int file, BlockPlace* places,
                                             char* buffers, uint64_t seed);

 private:
  friend class DiskStore;

  // Blocks in flight. Each has a buffer, and a spare slot in the file.
  static int64_t Depth(StoreShape shape) {
    return std::min(shape.blocks(), std::clamp<int64_t>(shape.blocks() / 32, 16, 32));
  }
  static int64_t SlotBytes(StoreShape shape) { return RoundUp(shape.BytesIn(0), kSector); }

  StatusOr<UniqueFd> CreateNamelessFile() const;
  StatusOr<UniqueFd> Reopen(int file);
  StatusOr<Io*> StartIo() ABSL_LOCKS_EXCLUDED(mutex_);  // Once. The Io lasts as long as this does.

  const std::string folder_;
  const Post post_;
  std::atomic<bool> warned_ = false;
  absl::Mutex mutex_;
  std::unique_ptr<Io> io_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace offloadd

#endif  // STORAGE_STATE_DISK_H_
