#ifndef SERVER_SHARD_KEPT_MESSAGE_H_
#define SERVER_SHARD_KEPT_MESSAGE_H_

#include <google/protobuf/message_lite.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "server/runtime/resources.h"

namespace offloadd {

// Keeps one serialized message in a memfd, after its 8-byte length, and grows as needed. Its
// owner has the memory admitted, which is an eighth more than the largest message, in whole pages.
// One thread at a time. A failure leaves the old message.
class KeptMessage {
 public:
  // `id` is the field of a record that names the memfd. It outlives this object.
  explicit KeptMessage(int64_t& id) : id_(id) {}

  // Takes up the memfd that an earlier daemon left, if there is one.
  Status Recover(Resources& resources) {
    if (id_ == 0) return {};
    ASSIGN_OR_RETURN(region_, KeptRegion::Recover(id_, resources));
    return {};
  }

  // Makes room for a message of `bytes`, so that storing one cannot fail. The old memfd goes only
  // after the record names its copy, so a kill leaves the message in one or the other.
  Status MakeRoom(int64_t bytes, Resources& resources) {
    if (region_.size() >= bytes + kHeader) return {};
    ASSIGN_OR_RETURN(auto larger, KeptRegion::Create("offloadd-message",
                                                     bytes + bytes / 8 + kHeader, resources));
    std::copy_n(region_.At<char>(0), region_.size(), larger.At<char>(0));
    Publish(id_, larger.id());
    region_ = std::move(larger);
    return {};
  }

  // A kill leaves the old message, an empty one or the new one.
  Status Store(const google::protobuf::MessageLite& message, Resources& resources) {
    const auto bytes = static_cast<int>(message.ByteSizeLong());
    RETURN_IF_ERROR(MakeRoom(bytes, resources));
    Publish(*region_.At<int64_t>(0), 0);
    message.SerializeToArray(region_.At<char>(kHeader), bytes);
    Publish(*region_.At<int64_t>(0), bytes);
    return {};
  }

  void Load(google::protobuf::MessageLite& message) const {
    message.Clear();
    if (region_.size() == 0) return;
    message.ParseFromArray(region_.At<char>(kHeader), static_cast<int>(*region_.At<int64_t>(0)));
  }

  int64_t capacity() const { return std::max<int64_t>(region_.size() - kHeader, 0); }

 private:
  static constexpr int64_t kHeader = 8;
  int64_t& id_;
  KeptRegion region_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_KEPT_MESSAGE_H_
