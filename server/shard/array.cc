#include "server/shard/array.h"

#include <algorithm>
#include <utility>

namespace offloadd {

Split Array::Place(StoreShape shape, wire::Storage storage, int64_t room) {
  if (storage == wire::STORAGE_NVME) return {shape, 0};
  if (storage == wire::STORAGE_RAM) return {shape, shape.blocks()};
  return Split::Fitting(shape, room);
}

int64_t Array::MemoryBytes(Split split) {
  return WholePages(RamBytes(split.ram())) + Disk::BufferBytes(split.disk());
}

StatusOr<std::unique_ptr<Array>> Array::Create(const char* name, Split split, FileIndex index,
                                               Resources& resources) {
  auto array = std::make_unique<Array>();
  array->split_ = split;
  std::fill_n(index.places, split.whole.blocks(), BlockPlace{});
  if (split.disk().elements > 0) {
    ASSIGN_OR_RETURN(array->file_, resources.disk.CreateFile(split.disk()));
    array->file_ticket_ = resources.descriptor_store.Put(array->file_.get());
  }
  if (split.ram().elements > 0) {
    ASSIGN_OR_RETURN(array->ram_, KeptRegion::Create(name, RamBytes(split.ram()), resources));
  }
  RETURN_IF_ERROR(array->Open(index, resources));
  return array;
}

StatusOr<std::unique_ptr<Array>> Array::Recover(StoreShape shape, const ArrayRecord& record,
                                                FileIndex index, Resources& resources) {
  auto array = std::make_unique<Array>();
  array->split_ = {shape, record.ram_blocks};
  if (record.file_id != 0) {
    ASSIGN_OR_RETURN(array->file_,
                     resources.descriptor_store.Claim(record.file_id, array->file_ticket_));
  }
  if (record.ram_id != 0) {
    ASSIGN_OR_RETURN(array->ram_, KeptRegion::Recover(record.ram_id, resources));
  }
  RETURN_IF_ERROR(array->Open(index, resources));
  return array;
}

Status Array::Open(FileIndex index, Resources& resources) {
  std::unique_ptr<Store> ram, disk;
  if (file_.valid()) {
    const StoreShape shape = split_.disk();
    ASSIGN_OR_RETURN(buffers_,
                     AllocateRegion("offloadd-buffers", Disk::BufferBytes(shape), resources));
    ASSIGN_OR_RETURN(disk, resources.disk.OpenStore(shape, file_.get(), index.places,
                                                    buffers_.At<char>(0), index.seed));
  }
  if (split_.ram_blocks > 0 || !disk) ram = NewRamStore(split_.ram(), ram_.At<char>(0));
  store_ = JoinStores(split_, std::move(ram), std::move(disk));
  return {};
}

}  // namespace offloadd
