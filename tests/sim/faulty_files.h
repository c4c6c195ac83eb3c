// A SIMULATION of failing disks and of power cuts, over real files.
#ifndef TESTS_SIM_FAULTY_FILES_H_
#define TESTS_SIM_FAULTY_FILES_H_

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "storage/io/files.h"

namespace offloadd {

// Takes the place of the real file layer while it lives. It refuses io_uring, so that it sees all.
class FaultyFiles : public Files {
 public:
  static constexpr int kShort = -1;  // In place of an errno: a transfer moves only a part.

  // What is under `root` now counts as durable.
  explicit FaultyFiles(const std::filesystem::path& root);
  ~FaultyFiles() override { Replace(nullptr); }

  // Fails the call that comes after `calls` more; if `lasting`, all after it too.
  void Fail(int64_t calls, int error, bool lasting);

  // Ends that, and returns whether a call has failed.
  bool Heal();

  // Copies to `image` what a power cut now might leave: each change that was not synced, to a file
  // or to one name in a folder, is lost or not. With no `random`, all are lost.
  void CutPower(const std::filesystem::path& image, std::mt19937* random);

  std::function<void()> before_call;  // Runs alone. It may use CutPower.
  bool refuses_direct = false;
  bool refuses_nameless = false;

  int Open(const std::string& path, int flags, mode_t mode) override;
  int64_t Read(int fd, char* to, int64_t size, int64_t offset) override;
  int64_t Write(int fd, const char* from, int64_t size, int64_t offset) override;
  int Sync(int fd) override;
  int Allocate(int fd, int64_t size) override;
  int Rename(const std::string& from, const std::string& to) override;
  int Remove(const std::string& path) override;
  int MakeFolder(const std::string& path) override;
  int List(const std::string& folder, std::vector<std::string>& names) override;
  int WriteBack(int fd, int64_t offset, int64_t size, bool wait) override;
  bool AllowsRing() override { return false; }

 private:
  struct Node {
    UniqueFd fd;  // Keeps the inode's number from being used again.
    bool folder = false;
    std::string synced_bytes;
    std::map<std::string, ino_t> synced_names;
  };

  // Runs `call` with the size that it may transfer, unless it is to fail.
  int64_t Pass(int64_t size, const std::function<int64_t(int64_t)>& call);
  ino_t Know(const std::string& path);
  std::map<std::string, ino_t> NamesIn(const Node& folder);
  void MarkSynced(ino_t inode, bool recursively);
  void CopyOut(ino_t inode, const std::filesystem::path& to, std::mt19937* random);

  std::recursive_mutex mutex_;
  std::map<ino_t, Node> nodes_;
  ino_t root_;
  int64_t countdown_ = INT64_MAX;
  int error_ = 0;
  bool lasting_ = false, failed_ = false;
};

}  // namespace offloadd

#endif  // TESTS_SIM_FAULTY_FILES_H_
