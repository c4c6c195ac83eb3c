#ifndef SERVER_SHARD_ARRAY_H_
#define SERVER_SHARD_ARRAY_H_

#include "proto/checks.h"
#include "server/runtime/resources.h"
#include "server/shard/records.h"

namespace offloadd {

// A store, with the memory and the file that it lives in.
class Array {
 public:
  struct Bookkeeping {
    BlockPlace* places;  // One for each block.
    uint64_t seed;
  };

  // With STORAGE_AUTO, keeps in RAM what fits in `room`.
  static Split Place(StoreShape shape, wire::Storage storage, int64_t room);
  static int64_t MemoryBytes(Split split);

  // The caller has had MemoryBytes admitted.
  static StatusOr<std::unique_ptr<Array>> Create(const char* name, Split split, Bookkeeping books,
                                                 Resources& resources);
  static StatusOr<std::unique_ptr<Array>> Recover(StoreShape shape, const ArrayRecord& record,
                                                  Bookkeeping books, Resources& resources);

  ArrayRecord record() const {
    return {split_.ram_blocks, ram_.id(), DescriptorStore::IdOf(file_ticket_)};
  }
  Split split() const { return split_; }
  Store& store() const { return *store_; }

 private:
  Status Open(Bookkeeping books, Resources& resources);

  Split split_;
  KeptRegion ram_;
  UniqueFd file_;
  DescriptorStore::Ticket file_ticket_;
  Region buffers_;
  std::unique_ptr<Store> store_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_ARRAY_H_
