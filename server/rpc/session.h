// One client's conversation, whatever carries it.
#ifndef SERVER_RPC_SESSION_H_
#define SERVER_RPC_SESSION_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "server/shard/registry.h"

namespace offloadd {

// Opens a shard for a trainer or a reader, and passes that client's requests on to it. It owns a
// reader's lease, but not the shard, which may be dropped at any time. When destroyed it leaves its
// shard, which frees an unnamed one.
//
// One thread at a time. A failed request is answered with its error, and the session goes on unless
// the outcome says otherwise.
class Session {
 public:
  struct Outcome {
    bool reply = true;
    bool last = false;  // End the connection.
    UniqueFd fd;        // To send with the reply.
  };

  // `registry` outlives it.
  Session(Registry& registry, Caller caller)
      : registry_(registry), caller_(std::move(caller)), number_(registry.NewSession()) {}
  ~Session() { Leave(Registry::LeaveReason::kGone); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Admits the memory for a request of `bytes`, before it is received. Hold it until the reply.
  StatusOr<Budget::Grant> MakeRoom(int64_t bytes) const;

  // Both take anything.
  Outcome Handle(std::string_view request, wire::Reply& reply);
  Outcome Handle(const wire::Request& request, wire::Reply& reply);

  void Refuse(const Status& why, wire::Reply& reply) const;
  bool opened() const { return trains_ || reader_; }

 private:
  Status Dispatch(const wire::Request& request, wire::Reply& reply, Outcome& outcome);
  Status Open(const wire::Open& open, wire::Reply& reply, Outcome& outcome);
  Status OpenReader(const wire::Open& open, wire::Reply& reply, Outcome& outcome);
  void Close(const wire::Close& close);
  void Leave(Registry::LeaveReason how);

  Registry& registry_;
  const Caller caller_;
  const int64_t number_;
  wire::Request request_;  // Keeps its buffers between requests.
  bool trains_ = false;
  std::weak_ptr<Shard> shard_;
  Budget::Grant window_grant_;
  std::unique_ptr<Reader> reader_;
};

}  // namespace offloadd

#endif  // SERVER_RPC_SESSION_H_
