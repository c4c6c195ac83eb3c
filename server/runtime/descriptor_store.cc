#include "server/runtime/descriptor_store.h"

#include <fcntl.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/socket.h"
#include "base/text.h"

namespace offloadd {
namespace {

// Names are short, since all of them must fit in one environment variable.
constexpr char kRoot = 'r', kPart = 'p';

}  // namespace

Status DescriptorStore::ConnectToSupervisor() {
  address_ = Variable("NOTIFY_SOCKET");
  if (address_.empty()) return {};
  if (address_[0] == '@') address_[0] = 0;
  socket_ = UniqueFd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval timeout = {.tv_sec = 30};
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) != 0) {
    return SystemError(errno, "cannot make a socket for NOTIFY_SOCKET");
  }
  // systemd tells its limit from version 254 on.
  if (int64_t limit = 0; absl::SimpleAtoi(Variable("FDSTORE"), &limit) && limit > 0)
    capacity_ = std::min(capacity_, limit);
  if (Variable("LISTEN_PID") == absl::StrCat(getpid())) Inherit();
  return {};
}

void DescriptorStore::Inherit() {
  int count = 0;
  if (!absl::SimpleAtoi(Variable("LISTEN_FDS"), &count)) return;
  const std::vector<std::string> names = absl::StrSplit(Variable("LISTEN_FDNAMES"), ':');
  for (int i = 0; i < std::min<int64_t>(count, std::ssize(names)); ++i) {
    UniqueFd fd(3 + i);
    ++count_;
    fcntl(fd.get(), F_SETFD, FD_CLOEXEC);
    int64_t id = 0;
    if ((names[i].starts_with(kRoot) || names[i].starts_with(kPart)) &&
        absl::SimpleAtoi(names[i].substr(1), &id)) {
      inherited_[id] = {std::move(fd), names[i]};
      last_id_ = std::max<int64_t>(last_id_, id);
    } else {
      Forget(names[i]);
    }
  }
}

void DescriptorStore::Notify(const std::string& message, int fd) {
  if (!supervised()) return;
  const Status status = SendDatagram(socket_.get(), address_, message, fd);
  if (!status.ok()) Log("warning: jobs may not survive a restart: ", status.message());
}

DescriptorStore::Ticket DescriptorStore::Put(int fd, bool root) {
  const int64_t id = ++last_id_;
  ++count_;
  const std::string name = std::string(1, root ? kRoot : kPart) + std::to_string(id);
  // The store would otherwise drop the descriptor of a process that has ended.
  Notify("FDSTORE=1\nFDPOLL=0\nFDNAME=" + name, fd);
  return {this, Remove{id, name}};
}

void DescriptorStore::Forget(const std::string& name) {
  if (dropped_ != nullptr) return dropped_->push_back(name);
  --count_;
  if (!sealed_) Notify("FDSTOREREMOVE=1\nFDNAME=" + name);
}

Status DescriptorStore::CheckRoom() const {
  // The rest is for what admitted jobs add as they run, which is at most as much again.
  if (!supervised() || count_ + 8 <= capacity_ / 2) return {};
  return Error(absl::StatusCode::kResourceExhausted, "jobs already keep ", count_.load(),
               " descriptors with systemd, and are admitted up to half of ", capacity_);
}

void DescriptorStore::Attempt(absl::FunctionRef<bool()> recover) {
  std::vector<std::string> dropped;
  dropped_ = &dropped;
  const bool removes = recover();
  dropped_ = nullptr;
  for (size_t i = 0; removes && i < dropped.size(); ++i) Forget(dropped[i]);
}

std::vector<int64_t> DescriptorStore::Roots() const {
  std::vector<int64_t> roots;
  for (const auto& [id, inherited] : inherited_) {
    if (inherited.name[0] == kRoot) roots.push_back(id);
  }
  return roots;
}

StatusOr<UniqueFd> DescriptorStore::Claim(int64_t id, Ticket& ticket) {
  auto node = inherited_.extract(id);
  if (node.empty()) {
    return absl::DataLossError("a descriptor was not kept: raise FileDescriptorStoreMax");
  }
  ticket = {this, Remove{id, node.mapped().name}};
  return std::move(node.mapped().fd);
}

void DescriptorStore::DropUnclaimed() {
  for (const auto& [id, inherited] : std::exchange(inherited_, {})) Forget(inherited.name);
}

}  // namespace offloadd
