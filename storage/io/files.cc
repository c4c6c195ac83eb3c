#include "storage/io/files.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <atomic>
#include <filesystem>

#include "base/clock.h"
#include "base/text.h"

namespace offloadd {
namespace {

std::atomic<Files*> replacement = nullptr;

// Repeats `transfer(done)` until `size` bytes have moved.
template <typename Transfer>
Status TransferAll(const char* verb, const std::string& path, int64_t size, Transfer transfer) {
  for (int64_t done = 0; done < size;) {
    const int64_t count = transfer(done);
    if (count == 0) return Error(kFileError, "cannot ", verb, " ", Quoted(path), ": it ends early");
    if (count < 0 && errno != EINTR) return FileError(errno, verb, path);
    done += std::max<int64_t>(count, 0);
  }
  return {};
}

}  // namespace

Files& Files::Get() {
  static Files* const real = new Files;
  Files* files = replacement;
  return files != nullptr ? *files : *real;
}

void Files::Replace(Files* files) { replacement = files; }

int Files::Open(const std::string& path, int flags, mode_t mode) {
  return open(path.c_str(), flags | O_CLOEXEC, mode);
}

int64_t Files::Read(int fd, char* to, int64_t size, int64_t offset) {
  return pread(fd, to, size, offset);
}

int64_t Files::Write(int fd, const char* from, int64_t size, int64_t offset) {
  return pwrite(fd, from, size, offset);
}

int Files::Sync(int fd) { return fsync(fd); }

int Files::Allocate(int fd, int64_t size) {
  errno = posix_fallocate(fd, 0, size);
  return errno == 0 ? 0 : -1;
}

int Files::Rename(const std::string& from, const std::string& to) {
  return rename(from.c_str(), to.c_str());
}

int Files::Remove(const std::string& path) { return remove(path.c_str()); }
int Files::MakeFolder(const std::string& path) { return mkdir(path.c_str(), 0777); }

int Files::List(const std::string& folder, std::vector<std::string>& names) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  errno = error.value();
  return error ? -1 : 0;
}

int Files::WriteBack(int fd, int64_t offset, int64_t size, bool wait) {
  const int waits = wait ? SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER : 0;
  const int result = sync_file_range(fd, offset, size, SYNC_FILE_RANGE_WRITE | waits);
  return result != 0 && (errno == ENOSYS || errno == EINVAL) ? 0 : result;
}

Status FileError(int number, const char* verb, const std::string& path) {
  return {kFileError, SystemError(number, "cannot ", verb, " ", Quoted(path)).message()};
}

Status Damaged(const std::string& path, const std::string& how) {
  return Error(kFileError, Quoted(path), " is damaged: ", how);
}

StatusOr<File> File::Open(std::string path) {
  File file;
  // Without O_NONBLOCK, a pipe in the file's place would be waited on for ever.
  file.fd_ = UniqueFd(Files::Get().Open(path, O_RDONLY | O_NONBLOCK, 0));
  struct stat about = {};
  if (!file.fd_.valid() || fstat(file.fd(), &about) != 0) return FileError(errno, "open", path);
  if (!S_ISREG(about.st_mode)) return Damaged(path, "it is not a regular file");
  file.size_ = about.st_size;
  file.path_ = std::move(path);
  return file;
}

StatusOr<File> File::Create(std::string path) {
  File file;
  file.fd_ = UniqueFd(Files::Get().Open(path, O_WRONLY | O_CREAT | O_EXCL, 0666));
  if (!file.fd_.valid()) return FileError(errno, "create", path);
  file.path_ = std::move(path);
  return file;
}

Status File::Read(char* to, int64_t size, int64_t offset) const {
  return TransferAll("read", path_, size, [&](int64_t done) {
    return Files::Get().Read(fd(), to + done, size - done, offset + done);
  });
}

Status File::Write(std::string_view bytes, int64_t offset) const {
  return TransferAll("write", path_, std::ssize(bytes), [&](int64_t done) {
    return Files::Get().Write(fd(), bytes.data() + done, std::ssize(bytes) - done, offset + done);
  });
}

Status File::Sync() const {
  return Files::Get().Sync(fd()) == 0 ? Status() : FileError(errno, "sync", path_);
}

StatusOr<std::string> ReadWholeFile(const std::string& path, int64_t most_bytes) {
  ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() > most_bytes) return Damaged(path, "it has over " + FormatBytes(most_bytes));
  std::string bytes(file.size(), 0);
  RETURN_IF_ERROR(file.Read(bytes.data(), file.size(), 0));
  return bytes;
}

Status WriteWholeFile(const std::string& path, std::string_view bytes) {
  ASSIGN_OR_RETURN(const File file, File::Create(path));
  RETURN_IF_ERROR(file.Write(bytes, 0));
  return file.Sync();
}

Status Rename(const std::string& from, const std::string& to) {
  return Files::Get().Rename(from, to) == 0 ? Status() : FileError(errno, "rename a file to", to);
}

Status SyncFolder(const std::string& path) {
  const UniqueFd fd(Files::Get().Open(path, O_RDONLY | O_DIRECTORY, 0));
  // Some network file systems cannot sync a folder, and need not.
  if (fd.valid() && (Files::Get().Sync(fd.get()) == 0 || errno == EINVAL)) return {};
  return FileError(errno, "sync", path);
}

StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  if (Files::Get().List(path, names) != 0) return FileError(errno, "list", path);
  return names;
}

StatusOr<std::vector<std::string>> MakeFolders(const std::string& path) {
  std::vector<std::string> changed;
  std::filesystem::path done;
  for (const auto& part : std::filesystem::path(path)) {
    const std::string parent = done.empty() ? "." : done.string();
    done /= part;
    std::error_code ignored;
    if (std::filesystem::is_directory(done, ignored)) continue;
    if (Files::Get().MakeFolder(done) != 0) {
      const int number = errno;
      if (!std::filesystem::is_directory(done, ignored)) return FileError(number, "create", done);
    }
    changed.push_back(parent);
  }
  return changed;
}

bool LockFile(int fd, double seconds) {
  const Clock::time_point start = Clock::now();
  while (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (SecondsSince(start) > seconds) return false;
    poll(nullptr, 0, 2);
  }
  return true;
}

}  // namespace offloadd
