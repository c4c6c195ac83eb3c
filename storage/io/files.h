// The one way in which storage reaches the file system.
#ifndef STORAGE_IO_FILES_H_
#define STORAGE_IO_FILES_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/handles.h"

namespace offloadd {

// Each method is one system call, and fails as that does, with -1 and errno. Tests put a subclass
// in its place to inject faults and to lose what was not synced. Thread-safe.
class Files {
 public:
  static Files& Get();
  static void Replace(Files* files);  // Null brings back the real one.

  virtual ~Files() = default;
  virtual int Open(const std::string& path, int flags, mode_t mode);
  virtual int64_t Read(int fd, char* to, int64_t size, int64_t offset);
  virtual int64_t Write(int fd, const char* from, int64_t size, int64_t offset);
  virtual int Sync(int fd);
  virtual int Allocate(int fd, int64_t size);
  virtual int Rename(const std::string& from, const std::string& to);
  virtual int Remove(const std::string& path);
  virtual int MakeFolder(const std::string& path);
  virtual int List(const std::string& folder, std::vector<std::string>& names);

  // Starts writing a range to the device, or waits for that. It makes nothing durable.
  virtual int WriteBack(int fd, int64_t offset, int64_t size, bool wait);

  // Whether reads and writes may go around this class, through io_uring.
  virtual bool AllowsRing() { return true; }
};

// All failures below are kFileError, and name the path.
Status FileError(int number, const char* verb, const std::string& path);
Status Damaged(const std::string& path, const std::string& how);

// Owns a descriptor. Thread-safe. After a failed Write or Sync, the contents are unknown.
class File {
 public:
  static StatusOr<File> Open(std::string path);    // A regular file, to read.
  static StatusOr<File> Create(std::string path);  // One that does not exist, to write.

  // Transfer all the bytes, or fail.
  Status Read(char* to, int64_t size, int64_t offset) const;
  Status Write(std::string_view bytes, int64_t offset) const;
  Status Sync() const;

  const std::string& path() const { return path_; }
  int fd() const { return fd_.get(); }
  int64_t size() const { return size_; }  // When it was opened.

 private:
  std::string path_;
  UniqueFd fd_;
  int64_t size_ = 0;
};

StatusOr<std::string> ReadWholeFile(const std::string& path, int64_t most_bytes);

// Creates and syncs a file.
Status WriteWholeFile(const std::string& path, std::string_view bytes);

Status Rename(const std::string& from, const std::string& to);
Status SyncFolder(const std::string& path);
StatusOr<std::vector<std::string>> ListFolder(const std::string& path);

// Like mkdir -p. Returns the folders that gained an entry, which are not synced yet.
StatusOr<std::vector<std::string>> MakeFolders(const std::string& path);

// Takes an exclusive flock, which lasts until every use of that open file has ended. Returns false
// if it is still held after `seconds`, and true on a file system that has no locks.
bool LockFile(int fd, double seconds);

}  // namespace offloadd

#endif  // STORAGE_IO_FILES_H_
