// systemd's descriptor store, which keeps jobs' memory and files while the daemon is replaced.
#ifndef SERVER_RUNTIME_DESCRIPTOR_STORE_H_
#define SERVER_RUNTIME_DESCRIPTOR_STORE_H_

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/handles.h"

namespace offloadd {

// Each descriptor is kept under a number, and records refer to others by those numbers. A new
// daemon starts from the roots, claims what they lead to, and drops the rest. So a descriptor is
// put here before a record names it, and removed after none does. Without a supervisor nothing is
// kept.
//
// Put, CheckRoom, Notify, Seal and dropping a ticket are thread-safe. The other methods are for the
// daemon's start, before it serves anyone. It outlives its tickets. If systemd cannot be told of a
// descriptor, that is logged and the daemon goes on.
class DescriptorStore {
  struct Remove {
    void operator()(DescriptorStore* store) const { store->Forget(name); }
    int64_t id;
    std::string name;
  };

 public:
  // Removes its descriptor from the store when it goes.
  using Ticket = std::unique_ptr<DescriptorStore, Remove>;
  static int64_t IdOf(const Ticket& ticket) { return ticket ? ticket.get_deleter().id : 0; }

  // Reads NOTIFY_SOCKET and takes the descriptors of LISTEN_FDS.
  Status ConnectToSupervisor();
  bool supervised() const { return socket_.valid(); }
  void Notify(const std::string& message, int fd = -1);

  Ticket Put(int fd, bool root = false);

  // Refuses if one more shard or extent might not be kept.
  Status CheckRoom() const;

  // Runs `recover`. Descriptors whose tickets it drops are removed only if it returns true.
  void Attempt(absl::FunctionRef<bool()> recover);

  std::vector<int64_t> Roots() const;
  StatusOr<UniqueFd> Claim(int64_t id, Ticket& ticket);
  void DropUnclaimed();

  // From now on, tickets leave their descriptors for the next daemon.
  void Seal() { sealed_ = true; }

 private:
  struct Inherited {
    UniqueFd fd;
    std::string name;
  };
  void Inherit();
  void Forget(const std::string& name);

  UniqueFd socket_;
  std::string address_;
  std::map<int64_t, Inherited> inherited_;
  std::atomic<int64_t> last_id_ = 0;
  std::atomic<int64_t> count_ = 0;
  int64_t capacity_ = 12'000;                    // Their names must fit in 128 KiB.
  std::vector<std::string>* dropped_ = nullptr;  // During an attempt.
  std::atomic<bool> sealed_ = false;
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_DESCRIPTOR_STORE_H_
