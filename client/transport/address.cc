#include "client/transport/address.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/endpoint.h"
#include "base/host.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

namespace fs = std::filesystem;

constexpr char kSystemSocket[] = "/run/offloadd/offloadd.sock";

// A folder that only this user can enter. Not XDG_RUNTIME_DIR, which goes away at logout.
StatusOr<std::string> PrivateFolder() {
  for (const std::string& parent :
       {Variable("TMPDIR"), std::string("/tmp"), std::string("/dev/shm")}) {
    if (!parent.starts_with('/') || parent.size() > 56) continue;  // A socket's path is short.
    const std::string folder = absl::StrCat(parent, "/offloadd-", geteuid());
    mkdir(folder.c_str(), 0700);
    struct stat made = {};
    if (lstat(folder.c_str(), &made) == 0 && S_ISDIR(made.st_mode) && made.st_uid == geteuid() &&
        (made.st_mode & 077) == 0) {
      return folder;
    }
  }
  return absl::UnavailableError(
      "cannot make a private folder for a daemon in TMPDIR, /tmp or /dev/shm: start offloadd "
      "yourself and set OFFLOADD_ADDRESS");
}

std::vector<std::string> OnDemandFlags(std::string nvme_dir) {
  std::vector<std::string> flags;
  std::error_code ignored;
  if (nvme_dir.empty()) nvme_dir = Variable("OFFLOADD_NVME_DIR");
  if (!nvme_dir.empty()) flags.push_back("--nvme-dir=" + fs::absolute(nvme_dir, ignored).string());
  for (const auto& [name, flag] :
       {std::pair("OFFLOADD_KEEP_JOBS", "--keep-jobs="), {"OFFLOADD_NUMA", "--numa="}}) {
    if (const std::string value = Variable(name); !value.empty()) flags.push_back(flag + value);
  }
  return flags;
}

// A daemon dies with its cgroup and is charged to it, so two batch jobs must not share one. The
// tasks of one Slurm step do, so that they divide its memory and cores.
std::string DaemonName(const std::vector<std::string>& flags) {
  utsname host = {};
  uname(&host);
  std::error_code ignored;
  const std::string identity = absl::StrCat(
      kVersion, host.nodename, CgroupsAboveTask(""),
      fs::read_symlink("/proc/self/ns/cgroup", ignored).string(), absl::StrJoin(flags, "\n"));
  return absl::StrCat(absl::Hex(std::hash<std::string>()(identity), absl::kZeroPad16), ".sock");
}

}  // namespace

StatusOr<Address> Address::Resolve(std::string text, std::string nvme_dir) {
  if (text.empty()) text = Variable("OFFLOADD_ADDRESS");
  if (text.empty()) {
    if (access(kSystemSocket, F_OK) == 0) return Address{.socket = kSystemSocket};
    ASSIGN_OR_RETURN(const std::string folder, PrivateFolder());
    const auto flags = OnDemandFlags(std::move(nvme_dir));
    return Address{.socket = folder + "/" + DaemonName(flags), .on_demand = true, .flags = flags};
  }
  absl::string_view path = text;
  if ((absl::ConsumePrefix(&path, "unix:") && !path.empty()) || text.starts_with('/')) {
    return Address{.socket = fs::path(std::string(path)).lexically_normal()};
  }
  if (!Endpoint::Parse(text).ok()) {
    return Invalid("the address ", Quoted(text), " is neither unix:PATH nor HOST:PORT");
  }
  return Address{.tcp = text};
}

std::vector<std::string> OnDemandSockets() {
  std::vector<std::string> sockets;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(PrivateFolder().value_or(""), ignored)) {
    if (entry.path().extension() == ".sock") sockets.push_back(entry.path());
  }
  return sockets;
}

}  // namespace offloadd
