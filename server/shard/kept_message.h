#ifndef SERVER_SHARD_KEPT_MESSAGE_H_
#define SERVER_SHARD_KEPT_MESSAGE_H_

#include <google/protobuf/message_lite.h>

#include "server/runtime/resources.h"

namespace offloadd {

// Keeps one serialized message in a memfd, after its 8-byte length, and grows as needed. Its
// owner has the memory admitted, which is an eighth more than the largest message, in whole pages.
class JournalEntry {
 public:
  // `id` is the field of a record that names the memfd.
  Status Open(int64_t& id, Resources& resources) {
    id_ = &id;
    if (id == 0) return {};
    ASSIGN_OR_RETURN(region_, KeptRegion::Recover(id, resources));
    return {};
  }

  // Makes room for a message of `bytes`, so that storing one cannot fail.
  Status MakeRoom(int64_t bytes, Resources& resources) {
    if (region_.size() >= bytes + kHeader) return {};
    ASSIGN_OR_RETURN(auto larger, KeptRegion::Create("offloadd-journal",
                                                     bytes + bytes / 8 + kHeader, resources));
    std::copy_n(region_.At<char>(0), region_.size(), larger.At<char>(0));
    Publish(*id_, larger.id());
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
  int64_t* id_ = nullptr;
  KeptRegion region_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_KEPT_MESSAGE_H_
