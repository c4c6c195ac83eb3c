#include "storage/state/disk.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <random>

#include "base/log.h"
#include "base/text.h"
#include "storage/io/files.h"
#include "storage/state/disk_store.h"
#include "storage/state/region.h"

namespace offloadd {

Status Disk::Check() {
  if (folder_.empty()) return {};
  RETURN_IF_ERROR(MakeFolders(folder_).status());
  return CreateNamelessFile().status();
}

StatusOr<UniqueFd> Disk::CreateNamelessFile() const {
  UniqueFd fd(Files::Get().Open(folder_, O_TMPFILE | O_RDWR | O_EXCL, 0600));
  if (!fd.valid() && (errno == EOPNOTSUPP || errno == EISDIR)) {
    const std::string path = absl::StrCat(folder_, "/offloadd-", getpid(), std::random_device()());
    fd = UniqueFd(Files::Get().Open(path, O_CREAT | O_RDWR | O_EXCL, 0600));
    if (fd.valid() && Files::Get().Remove(path) != 0) return FileError(errno, "remove", path);
  }
  if (!fd.valid()) return FileError(errno, "create a file in", folder_);
  return fd;
}

StatusOr<UniqueFd> Disk::CreateFile(StoreShape shape) {
  const int64_t bytes = FileBytes(shape);
  ASSIGN_OR_RETURN(UniqueFd fd, CreateNamelessFile());
  struct statvfs space = {};
  const bool known = fstatvfs(fd.get(), &space) == 0 && space.f_blocks > 0;
  const auto available = static_cast<int64_t>(space.f_bavail * space.f_frsize);
  // Asking for more than there is would fill the disk for a moment, and fail others' writes.
  errno = ENOSPC;
  if ((!known || bytes <= available) && Files::Get().Allocate(fd.get(), bytes) == 0) return fd;
  if (errno == EFBIG) return OverFileSizeLimit(bytes);
  if (errno != ENOSPC && errno != EDQUOT) return FileError(errno, "reserve space in", folder_);
  return SystemError(errno, "the job needs ", FormatBytes(bytes), " (", bytes, " bytes) in ",
                     Quoted(folder_), ", which has ", FormatBytes(available), " (", available,
                     " bytes) available");
}

int64_t Disk::BufferBytes(StoreShape shape) { return Depth(shape) * SlotBytes(shape); }

StatusOr<Io*> Disk::StartIo() {
  const absl::MutexLock lock(&mutex_);
  if (io_) return io_.get();
  try {
    auto ring = NewRingIo();
    if (!ring.ok()) Log(ring.status().message(), ", so NVMe goes through pread and pwrite threads");
    io_ = ring.ok() ? *std::move(ring) : NewThreadIo();
  } catch (const std::system_error&) {
    return absl::ResourceExhaustedError(
        "the daemon cannot start threads for NVMe: raise ulimit -u, or its cgroup's pids.max");
  }
  return io_.get();
}

// A killed daemon's writes may still be on their way to slots that this one takes for spare. They
// hold that daemon's own opening of the file, and with it the lock.
StatusOr<UniqueFd> Disk::Reopen(int file) {
  const std::string link = absl::StrCat("/proc/self/fd/", file);
  UniqueFd fd(Files::Get().Open(link, O_RDWR | O_DIRECT, 0));
  if (!fd.valid() && errno == EINVAL) {
    if (!warned_.exchange(true)) {
      Log(Quoted(folder_), " refuses O_DIRECT, so its state goes through the page cache");
    }
    fd = UniqueFd(Files::Get().Open(link, O_RDWR, 0));
  }
  if (!fd.valid()) return FileError(errno, "open a file in", folder_);
  if (!LockFile(fd.get(), 60)) return FileError(EBUSY, "take over a file in", folder_);
  return fd;
}

StatusOr<std::unique_ptr<Store>> Disk::OpenStore(StoreShape shape, int file, BlockPlace* places,
                                                 char* buffers, uint64_t seed) {
  ASSIGN_OR_RETURN(UniqueFd fd, Reopen(file));
  ASSIGN_OR_RETURN(Io* const io, StartIo());
  return std::make_unique<DiskStore>(*this, *io, shape, std::move(fd), places, buffers, seed);
}

}  // namespace offloadd
