#include "storage/checkpoint/checked_file.h"

#include <fcntl.h>

#include "storage/io/checksum.h"

namespace offloadd {
namespace {

constexpr int64_t kSpan = FileDigest::kSpanBytes;

}  // namespace

StatusOr<FileDigest> DigestOf(const File& file) {
  FileDigest digest = {file.size()};
  std::string span;
  for (int64_t at = 0; at < file.size(); at += kSpan) {
    span.resize(std::min(kSpan, file.size() - at));
    RETURN_IF_ERROR(file.Read(span.data(), std::ssize(span), at));
    digest.checksums.push_back(Checksum(span));
  }
  return digest;
}

Status CacheLimiter::Wrote(const File& file, int64_t offset, int64_t bytes) {
  // A failure that is reported here would not be reported again by the final sync.
  const auto write_back = [&](int64_t from, int64_t size, bool wait) {
    return Files::Get().WriteBack(file.fd(), from, size, wait) == 0
               ? Status()
               : FileError(errno, "write", file.path());
  };
  if (bytes < kSpan / 16) return {};
  RETURN_IF_ERROR(write_back(offset, bytes, false));
  ranges_.emplace_back(offset, bytes);
  for (bytes_ += bytes; bytes_ > kMostBytes; ranges_.pop_front()) {
    const auto [from, size] = ranges_.front();
    RETURN_IF_ERROR(write_back(from, size, true));
    posix_fadvise(file.fd(), from, size, POSIX_FADV_DONTNEED);
    bytes_ -= size;
  }
  return {};
}

Status CheckedWriter::WriteSpans(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); at += kSpan) {
    digest_.checksums.push_back(Checksum(bytes.substr(at, kSpan)));
  }
  const int64_t offset = std::exchange(digest_.bytes, digest_.bytes + std::ssize(bytes));
  RETURN_IF_ERROR(file_.Write(bytes, offset));
  return cache_.Wrote(file_, offset, std::ssize(bytes));
}

Status CheckedWriter::Append(std::string_view bytes) {
  if (!pending_.empty()) {
    const std::string_view head = bytes.substr(0, kSpan - pending_.size());
    pending_ += head;
    bytes.remove_prefix(head.size());
    if (pending_.size() < kSpan) return {};
    RETURN_IF_ERROR(WriteSpans(pending_));
  }
  const size_t whole = bytes.size() / kSpan * kSpan;
  pending_ = bytes.substr(whole);
  return WriteSpans(bytes.substr(0, whole));
}

StatusOr<FileDigest> CheckedWriter::Finish() {
  RETURN_IF_ERROR(WriteSpans(pending_));
  RETURN_IF_ERROR(file_.Sync());
  posix_fadvise(file_.fd(), 0, 0, POSIX_FADV_DONTNEED);
  return digest_;
}

StatusOr<CheckedReader> CheckedReader::Open(const std::string& path, const FileDigest& digest) {
  CheckedReader reader;
  ASSIGN_OR_RETURN(reader.file_, File::Open(path));
  if (reader.file_.size() != digest.bytes) {
    return Damaged(path,
                   absl::StrCat("it has ", reader.file_.size(), " bytes, not ", digest.bytes));
  }
  reader.digest_ = &digest;
  return reader;
}

Status CheckedReader::ReadSpan(int64_t index, char* to, int64_t size) const {
  RETURN_IF_ERROR(file_.Read(to, size, index * kSpan));
  if (Checksum({to, static_cast<size_t>(size)}) == digest_->checksums[index]) return {};
  return Damaged(path(), absl::StrCat("bytes ", index * kSpan, " to ", index * kSpan + size,
                                      " do not match their checksum"));
}

Status CheckedReader::Read(char* to, int64_t size, int64_t offset) {
  if (size < 0 || offset < 0 || size > digest_->bytes - offset) {
    return Damaged(path(), "it is shorter than its header says");
  }
  for (const int64_t end = offset + size; offset < end;) {
    const int64_t index = offset / kSpan;
    const int64_t span_bytes = std::min(kSpan, digest_->bytes - index * kSpan);
    const int64_t count = std::min(end, index * kSpan + span_bytes) - offset;
    if (count == span_bytes) {
      RETURN_IF_ERROR(ReadSpan(index, to, count));
    } else {
      if (span_index_ != index) {
        span_index_ = -1;
        span_.resize(span_bytes);
        RETURN_IF_ERROR(ReadSpan(index, span_.data(), span_bytes));
        span_index_ = index;
      }
      span_.copy(to, count, offset % kSpan);
    }
    to += count;
    offset += count;
  }
  return {};
}

}  // namespace offloadd
