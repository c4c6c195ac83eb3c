#ifndef SERVER_SHARD_ARRAY_H_
#define SERVER_SHARD_ARRAY_H_

#include <cstdint>
#include <memory>

#include "proto/checks.h"
#include "server/runtime/resources.h"
#include "server/shard/records.h"

namespace offloadd {

// A store, with the memory and the file that it lives in, which it owns. It does not change once it
// is made, so any thread may use it. A failure to make one leaves nothing behind.
class Array {
 public:
  // How the blocks in the file are found and checked.
  struct FileIndex {
    BlockPlace* places;  // One for each block. They outlive the array.
    uint64_t seed;       // Of the checksums.
  };

  // With STORAGE_AUTO, keeps in RAM what fits in `room`.
  static Split Place(StoreShape shape, wire::Storage storage, int64_t room);
  static int64_t MemoryBytes(Split split);

  // The caller has had MemoryBytes admitted.
  static StatusOr<std::unique_ptr<Array>> Create(const char* name, Split split, FileIndex index,
                                                 Resources& resources);
  static StatusOr<std::unique_ptr<Array>> Recover(StoreShape shape, const ArrayRecord& record,
                                                  FileIndex index, Resources& resources);

  ArrayRecord record() const {
    return {split_.ram_blocks, ram_.id(), DescriptorStore::IdOf(file_ticket_)};
  }
  Split split() const { return split_; }
  Store& store() const { return *store_; }

 private:
  Status Open(FileIndex index, Resources& resources);

  Split split_;
  KeptRegion ram_;
  UniqueFd file_;
  DescriptorStore::Ticket file_ticket_;
  Region buffers_;
  std::unique_ptr<Store> store_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_ARRAY_H_
