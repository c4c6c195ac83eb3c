#include "tests/sim/faulty_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>
#include <sstream>

namespace offloadd {
namespace {

std::string LinkTo(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

std::string BytesOf(int fd) {
  std::ostringstream bytes;
  bytes << std::ifstream(LinkTo(fd)).rdbuf();
  return bytes.str();
}

}  // namespace

FaultyFiles::FaultyFiles(const std::filesystem::path& root) : root_(Know(root)) {
  MarkSynced(root_, true);
  Replace(this);
}

void FaultyFiles::Fail(int64_t calls, int error, bool lasting) {
  const std::lock_guard lock(mutex_);
  countdown_ = calls;
  error_ = error;
  lasting_ = lasting;
  failed_ = false;
}

bool FaultyFiles::Heal() {
  const std::lock_guard lock(mutex_);
  countdown_ = INT64_MAX;
  return failed_;
}

int64_t FaultyFiles::Pass(int64_t size, const std::function<int64_t(int64_t)>& call) {
  const std::lock_guard lock(mutex_);
  if (before_call) before_call();
  const bool fails = countdown_ == 0 || (countdown_ < 0 && lasting_);
  --countdown_;
  failed_ |= fails;
  if (!fails) return call(size);
  // Direct transfers stop at a sector's end.
  if (error_ == kShort) return call(size % 4096 == 0 ? RoundUp(size / 2, 4096) : (size + 1) / 2);
  errno = error_;
  return -1;
}

int FaultyFiles::Open(const std::string& path, int flags, mode_t mode) {
  if (refuses_direct && (flags & O_DIRECT) != 0) return errno = EINVAL, -1;
  if (refuses_nameless && (flags & O_TMPFILE) == O_TMPFILE) return errno = EOPNOTSUPP, -1;
  return Pass(0, [&](int64_t) { return Files::Open(path, flags, mode); });
}

int64_t FaultyFiles::Read(int fd, char* to, int64_t size, int64_t offset) {
  return Pass(size, [&](int64_t part) { return Files::Read(fd, to, part, offset); });
}

int64_t FaultyFiles::Write(int fd, const char* from, int64_t size, int64_t offset) {
  return Pass(size, [&](int64_t part) { return Files::Write(fd, from, part, offset); });
}

int FaultyFiles::Sync(int fd) {
  return Pass(0, [&](int64_t) {
    MarkSynced(Know(LinkTo(fd)), false);
    return 0;
  });
}

int FaultyFiles::Allocate(int fd, int64_t size) {
  return Pass(0, [&](int64_t) { return Files::Allocate(fd, size); });
}

int FaultyFiles::Rename(const std::string& from, const std::string& to) {
  return Pass(0, [&](int64_t) { return Files::Rename(from, to); });
}

int FaultyFiles::Remove(const std::string& path) {
  return Pass(0, [&](int64_t) { return Files::Remove(path); });
}

int FaultyFiles::MakeFolder(const std::string& path) {
  return Pass(0, [&](int64_t) { return Files::MakeFolder(path); });
}

int FaultyFiles::List(const std::string& folder, std::vector<std::string>& names) {
  return Pass(0, [&](int64_t) { return Files::List(folder, names); });
}

int FaultyFiles::WriteBack(int /*fd*/, int64_t /*offset*/, int64_t /*size*/, bool /*wait*/) {
  return Pass(0, [](int64_t) { return 0; });
}

ino_t FaultyFiles::Know(const std::string& path) {
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about = {};
  fstat(fd.get(), &about);
  nodes_.try_emplace(about.st_ino, Node{std::move(fd), S_ISDIR(about.st_mode)});
  return about.st_ino;
}

std::map<std::string, ino_t> FaultyFiles::NamesIn(const Node& folder) {
  std::map<std::string, ino_t> names;
  std::error_code removed;
  for (const auto& entry : std::filesystem::directory_iterator(LinkTo(folder.fd.get()), removed)) {
    names[entry.path().filename()] = Know(entry.path());
  }
  return names;
}

void FaultyFiles::MarkSynced(ino_t inode, bool recursively) {
  Node& node = nodes_.at(inode);
  if (!node.folder) node.synced_bytes = BytesOf(node.fd.get());
  if (node.folder) node.synced_names = NamesIn(node);
  for (const auto& [name, child] : node.synced_names) {
    if (recursively) MarkSynced(child, true);
  }
}

void FaultyFiles::CopyOut(ino_t inode, const std::filesystem::path& to, std::mt19937* random) {
  const auto lands = [&] { return random != nullptr && (*random)() % 2 == 0; };
  const Node& node = nodes_.at(inode);
  if (!node.folder) {
    std::string bytes = lands() ? BytesOf(node.fd.get()) : node.synced_bytes;
    // The size may have landed without the data.
    if (bytes != node.synced_bytes && lands())
      std::fill(bytes.begin() + bytes.size() / 2, bytes.end(), 0);
    std::ofstream(to) << bytes;
    return;
  }
  std::filesystem::create_directory(to);
  const std::map<std::string, ino_t> now = NamesIn(node);
  std::map<std::string, ino_t> all = now;
  all.insert(node.synced_names.begin(), node.synced_names.end());
  for (const auto& [name, either] : all) {
    const auto& names = lands() ? now : node.synced_names;
    if (names.contains(name)) CopyOut(names.at(name), to / name, random);
  }
}

void FaultyFiles::CutPower(const std::filesystem::path& image, std::mt19937* random) {
  const std::lock_guard lock(mutex_);
  CopyOut(root_, image, random);
}

}  // namespace offloadd
