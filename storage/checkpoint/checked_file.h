// Files whose every span of bytes has a checksum, kept elsewhere.
#ifndef STORAGE_CHECKPOINT_CHECKED_FILE_H_
#define STORAGE_CHECKPOINT_CHECKED_FILE_H_

#include <deque>

#include "storage/io/files.h"

namespace offloadd {

struct FileDigest {
  static constexpr int64_t kSpanBytes = 1 << 20;
  int64_t bytes = 0;
  std::vector<uint64_t> checksums;  // One for each span. The last span may be short.
};

// Reads a file that is already written.
StatusOr<FileDigest> DigestOf(const File& file);

// Keeps what a stream of writes leaves in the page cache within a bound, since a cgroup counts it.
class CacheLimiter {
 public:
  Status Wrote(const File& file, int64_t offset, int64_t bytes);

 private:
  static constexpr int64_t kMostBytes = 48 << 20;
  std::deque<std::pair<int64_t, int64_t>> ranges_;
  int64_t bytes_ = 0;
};

// Owns its file. One thread at a time. After a failure it must not be used.
class CheckedWriter {
 public:
  explicit CheckedWriter(File file) : file_(std::move(file)) {}

  Status Append(std::string_view bytes);

  // Writes the rest, and syncs.
  StatusOr<FileDigest> Finish();

 private:
  Status WriteSpans(std::string_view bytes);

  File file_;
  FileDigest digest_;
  CacheLimiter cache_;
  std::string pending_;  // Less than a span.
};

// Gives out only bytes that match their checksum. One thread at a time. A failure is kFileError,
// and leaves the bytes at `to` unspecified.
class CheckedReader {
 public:
  // `digest` outlives the reader.
  static StatusOr<CheckedReader> Open(const std::string& path, const FileDigest& digest);

  Status Read(char* to, int64_t size, int64_t offset);
  const std::string& path() const { return file_.path(); }

 private:
  Status ReadSpan(int64_t index, char* to, int64_t size) const;

  File file_;
  const FileDigest* digest_ = nullptr;
  std::string span_;  // The last one that was wanted in part.
  int64_t span_index_ = -1;
};

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_CHECKED_FILE_H_
