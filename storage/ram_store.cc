#include "storage/store.h"

namespace offloadd {
namespace {

// Three arrays, one after another, so that an update reads each as one long stream.
class RamStore final : public Store {
 public:
  RamStore(Region region, int64_t elements) : region_(std::move(region)), elements_(elements) {}

  Status Read(ChunkRange chunk, absl::FunctionRef<void(const ChunkState&)> use) override {
    return Modify(chunk, use);
  }

  Status Modify(ChunkRange chunk, absl::FunctionRef<void(const ChunkState&)> use) override {
    float* master = region_.At<float>(0) + chunk.offset;
    use({master, master + elements_, master + 2 * elements_});
    return {};
  }

 private:
  Region region_;
  int64_t elements_;
};

}  // namespace

int64_t RamStoreBytes(int64_t elements) { return WholePages(elements * 12); }

std::unique_ptr<Store> NewRamStore(Region region, int64_t elements) {
  return std::make_unique<RamStore>(std::move(region), elements);
}

}  // namespace offloadd
