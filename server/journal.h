#ifndef SERVER_JOURNAL_H_
#define SERVER_JOURNAL_H_

#include "server/extent.h"

namespace offloadd {

// Keeps one serialized message in a memfd, after its 8-byte length, and grows as needed.
class JournalEntry {
 public:
  // Makes room for a message of `bytes`, so that storing one cannot fail. Empties it if it grows.
  Status MakeRoom(int64_t bytes, Resources resources) {
    if (region_.size() >= bytes + kHeader) return {};
    const int64_t size = WholePages(bytes + bytes / 4 + kHeader);
    ASSIGN_OR_RETURN(grant_, resources.budget.Admit(size, "the step's record", [&]() -> Status {
      ASSIGN_OR_RETURN(region_, AllocateRegion("offloadd-journal", size, resources.pool));
      return {};
    }));
    return {};
  }

  Status Store(const google::protobuf::MessageLite& message, Resources resources) {
    const auto bytes = static_cast<int>(message.ByteSizeLong());
    RETURN_IF_ERROR(MakeRoom(bytes, resources));
    Publish(*region_.At<int64_t>(0), 0);
    message.SerializeToArray(region_.At<char>(kHeader), bytes);
    Publish(*region_.At<int64_t>(0), bytes);
    return {};
  }

  int64_t granted_bytes() const { return Budget::BytesOf(grant_); }

 private:
  static constexpr int64_t kHeader = 8;
  Budget::Grant grant_;
  Region region_;
};

}  // namespace offloadd

#endif  // SERVER_JOURNAL_H_
