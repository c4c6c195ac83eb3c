#include "storage/state/store.h"

#include "storage/state/disk.h"

namespace offloadd {
namespace {

class RamStore final : public Store {
 public:
  RamStore(StoreShape shape, char* data)
      : schema_(shape.schema), planes_(schema_.Locate(data, RamStride(shape))) {}

  void Load(int64_t block, bool /*contents*/, Loaded then) override {
    then(Page{schema_.Advance(planes_, block * StoreShape::kBlockElements), true});
  }

  void Keep(int64_t /*block*/, const Page& /*page*/, int64_t /*stamp*/, Kept then) override {
    then({});
  }

 private:
  const StateSchema schema_;
  const PlanePointers planes_;
};

class SplitStore final : public Store {
 public:
  SplitStore(Split split, std::unique_ptr<Store> ram, std::unique_ptr<Store> disk)
      : split_(split), ram_(std::move(ram)), disk_(std::move(disk)) {}

  void Load(int64_t block, bool contents, Loaded then) override {
    const auto [store, index] = Find(block);
    store->Load(index, contents, std::move(then));
  }

  void Keep(int64_t block, const Page& page, int64_t stamp, Kept then) override {
    const auto [store, index] = Find(block);
    store->Keep(index, page, stamp, std::move(then));
  }

  void ReadAhead(int64_t first) override { disk_->ReadAhead(first - InRamBefore(first)); }

 private:
  // Rounding up puts the first block in RAM and the last, which may be short, on disk.
  int64_t InRamBefore(int64_t block) const {
    const int64_t blocks = split_.whole.blocks();
    return (block * split_.ram_blocks + blocks - 1) / blocks;
  }

  std::pair<Store*, int64_t> Find(int64_t block) const {
    const int64_t before = InRamBefore(block);
    if (InRamBefore(block + 1) > before) return {ram_.get(), before};
    return {disk_.get(), block - before};
  }

  const Split split_;
  const std::unique_ptr<Store> ram_, disk_;
};

}  // namespace

std::unique_ptr<Store> NewRamStore(StoreShape shape, char* data) {
  return std::make_unique<RamStore>(shape, data);
}

Split Split::Fitting(StoreShape shape, int64_t room_bytes) {
  const int64_t buffers = Disk::BufferBytes(shape);
  // Where the buffers would be as large as the store, a file saves nothing.
  if (shape.bytes() <= std::max(room_bytes, buffers)) return {shape, shape.blocks()};
  const int64_t block_bytes = shape.schema.element_bytes() * StoreShape::kBlockElements;
  return {shape, std::max<int64_t>(room_bytes - buffers, 0) / block_bytes};
}

StoreShape Split::ram() const {
  return {whole.schema, std::min(whole.elements, ram_blocks * StoreShape::kBlockElements)};
}

std::unique_ptr<Store> JoinStores(Split split, std::unique_ptr<Store> ram,
                                  std::unique_ptr<Store> disk) {
  if (!disk) return ram;
  if (!ram) return disk;
  return std::make_unique<SplitStore>(split, std::move(ram), std::move(disk));
}

}  // namespace offloadd
