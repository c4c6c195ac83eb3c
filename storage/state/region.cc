#include "storage/state/region.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/text.h"

namespace offloadd {

Status OverFileSizeLimit(int64_t bytes) {
  rlimit limit = {};
  getrlimit(RLIMIT_FSIZE, &limit);
  return Error(absl::StatusCode::kResourceExhausted, "the job needs a file of ", FormatBytes(bytes),
               ", which is more than ",
               limit.rlim_cur < static_cast<rlim_t>(bytes)
                   ? "the daemon's file size limit (ulimit -f) of " +
                         FormatBytes(static_cast<int64_t>(limit.rlim_cur))
                   : "its file system allows");
}

StatusOr<Region> Region::Create(const char* name, int64_t bytes) {
  const int64_t size = WholePages(bytes);
  Region region;
  region.fd_ = UniqueFd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!region.fd_.valid() || ftruncate(region.fd(), size) != 0 ||
      fcntl(region.fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    if (errno == EFBIG) return OverFileSizeLimit(size);
    return SystemError(errno, "cannot create ", size, " bytes of shared memory");
  }
  ASSIGN_OR_RETURN(region.mapping_, Mapping::Create(region.fd(), size));
  return region;
}

StatusOr<Region> Region::Adopt(UniqueFd fd) {
  struct stat about = {};
  if (fstat(fd.get(), &about) != 0) return SystemError(errno, "cannot map kept memory");
  Region region;
  ASSIGN_OR_RETURN(region.mapping_, Mapping::Create(fd.get(), about.st_size));
  region.fd_ = std::move(fd);
  return region;
}

// Most systems give shared memory huge pages only on this request (Linux 6.1), and only around a
// page that exists.
bool Region::Collapse(int64_t offset) const {
  constexpr int kCollapse = 25;
  madvise(At<char>(offset), 1, MADV_POPULATE_WRITE);
  return madvise(At<char>(offset), kHugePageBytes, kCollapse) == 0;
}

Status Region::Populate(int64_t offset, int64_t bytes) const {
  for (int64_t at = offset; at + kHugePageBytes <= offset + bytes; at += kHugePageBytes) {
    if (!Collapse(at)) break;  // Small pages will do.
  }
  if (madvise(At<char>(offset), bytes, MADV_POPULATE_WRITE) == 0) return {};
  // Linux before 5.14 does not know the advice.
  if (errno == EINVAL && fallocate(fd(), 0, offset, bytes) == 0) return {};
  return SystemError(errno == EFAULT ? ENOMEM : errno, "cannot allocate ", size(), " bytes");
}

}  // namespace offloadd
