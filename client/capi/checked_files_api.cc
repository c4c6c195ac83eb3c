// What the Python package's engine uses of storage/. These are not part of the public C API.
//
// Each returns whether it succeeded. offload_private_files_text then gives its result, or why it
// failed.
#include "absl/functional/function_ref.h"
#include "storage/checkpoint/records.h"

namespace offloadd {
namespace {

thread_local std::string files_text;

bool Answer(absl::FunctionRef<StatusOr<std::string>()> call) {
  try {
    StatusOr<std::string> text = call();
    const bool ok = text.ok();
    files_text = ok ? *std::move(text) : std::string(text.status().message());
    return ok;
  } catch (const std::exception& error) {
    files_text = error.what();
    return false;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* offload_private_files_text() { return files_text.c_str(); }

// Creates and syncs a file of `count` parts. Gives its digest.
bool offload_private_files_write(const char* path, const char* const* parts, const int64_t* sizes,
                                 int64_t count) {
  return Answer([&]() -> StatusOr<std::string> {
    constexpr size_t kStride = 8 * FileDigest::kSpanBytes;  // So that the page cache is limited.
    ASSIGN_OR_RETURN(File file, File::Create(path));
    CheckedWriter writer(std::move(file));
    for (int64_t i = 0; i < count; ++i) {
      const std::string_view part(parts[i], sizes[i]);
      for (size_t at = 0; at < part.size(); at += kStride)
        RETURN_IF_ERROR(writer.Append(part.substr(at, kStride)));
    }
    ASSIGN_OR_RETURN(const FileDigest digest, writer.Finish());
    return DigestToJson(digest);
  });
}

// Syncs a file that other code has written. Gives its digest.
bool offload_private_files_adopt(const char* path) {
  return Answer([&]() -> StatusOr<std::string> {
    ASSIGN_OR_RETURN(const File file, File::Open(path));
    RETURN_IF_ERROR(file.Sync());
    ASSIGN_OR_RETURN(const FileDigest digest, DigestOf(file));
    return DigestToJson(digest);
  });
}

bool offload_private_files_check(const char* path, const char* digest) {
  return Answer([&]() -> StatusOr<std::string> {
    RETURN_IF_ERROR(CheckFile(path, digest));
    return "";
  });
}

bool offload_private_files_seal(const char* object) {
  return Answer([&] { return SealRecord(object); });
}

bool offload_private_files_record(const char* path, int64_t newest) {
  return Answer([&] { return ReadRecord(path, newest); });
}

bool offload_private_files_latest(const char* folder) {
  return Answer([&] { return LatestTag(folder); });
}

bool offload_private_files_pointer(const char* tagged) {
  return Answer([&] { return ReadPointer(tagged); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace offloadd
