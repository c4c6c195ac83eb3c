// Sessions, whatever carries them, and the list of their shards.
#ifndef SERVER_SESSION_H_
#define SERVER_SESSION_H_

#include <list>

#include "server/shard.h"

namespace offloadd {

inline constexpr int kMaxSessions = 1024;

std::string JobIdText(uint64_t id);

// Thread-safe.
class Registry {
 public:
  explicit Registry(Resources resources) : resources_(resources) {}

  Resources resources() const { return resources_; }
  std::vector<std::shared_ptr<Shard>> Shards() const;

  // If there has been no session for `patience` (or, before the first, for `first_patience`),
  // refuses all later ones and returns true.
  bool RetireIfIdle(Seconds first_patience, Seconds patience);

 private:
  friend class Session;
  const Resources resources_;
  mutable std::mutex mutex_;
  std::list<std::shared_ptr<Shard>> shards_;
  Clock::time_point idle_since_ = Clock::now();
  bool used_ = false;
  bool retired_ = false;
};

// Serves one client's requests, from one thread. Frees its shard when destroyed.
class Session {
 public:
  struct Outcome {
    bool reply = true;
    bool last = false;  // End the connection.
    int fd = -1;        // To send with the reply, where the carrier can. Stays the session's.
  };

  // `client` names the peer in logs and listings.
  Session(Registry& registry, std::string client)
      : registry_(registry), client_(std::move(client)) {}
  ~Session() { Close("its trainer has gone"); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  Outcome Handle(const wire::Request& request, wire::Reply& reply);

 private:
  Status Dispatch(const wire::Request& request, wire::Reply& reply, Outcome& outcome);
  Status Open(const wire::Open& open, wire::Reply& reply);
  void Close(const char* why);
  std::string Label() const;

  Registry& registry_;
  const std::string client_;
  std::shared_ptr<Shard> shard_;
};

}  // namespace offloadd

#endif  // SERVER_SESSION_H_
