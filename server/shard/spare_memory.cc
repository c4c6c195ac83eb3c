#include "server/shard/spare_memory.h"

#include <random>

namespace offloadd {
namespace {

// The lists take 1.375 bytes for each element, which holds 6.9% of Adam's elements. A small chunk
// also gets a few entries that it would otherwise lack.
constexpr int64_t ListWords(int64_t chunks, int64_t elements) {
  return 16 * chunks + elements * 11 / 32;
}

constexpr int64_t StageOffset(int64_t chunk) {
  return sizeof(SpareRecord) + chunk * sizeof(StageRecord);
}

int64_t RecordBytes(SpareMemory::Size size) {
  return StageOffset(size.chunks) +
         ListWords(size.chunks, size.elements) * int64_t{sizeof(uint32_t)};
}

}  // namespace

// Each chunk is given room for what the Forecaster keeps of it, too.
int64_t SpareMemory::Size::bytes() const {
  return WholePages(exchange_bytes) + WholePages(RecordBytes(*this)) + 64 * chunks;
}

StatusOr<std::unique_ptr<SpareMemory>> SpareMemory::Create(Size size, Resources& resources) {
  RETURN_IF_ERROR(resources.CheckDescriptors());
  auto spare = std::make_unique<SpareMemory>();
  spare->size_ = size;
  const auto allocate = [&]() -> Status {
    ASSIGN_OR_RETURN(spare->records_,
                     KeptRegion::Create("offloadd-forecasts", RecordBytes(size), resources));
    ASSIGN_OR_RETURN(spare->slots_,
                     KeptRegion::Create("offloadd-spare", size.exchange_bytes, resources));
    return {};
  };
  ASSIGN_OR_RETURN(spare->grant_,
                   resources.budget.Admit(size.bytes(), "early_update=True", allocate));
  std::random_device random;
  spare->record() = {spare->slots_.id(), uint64_t{random()} << 32 | random() | 1};
  return spare;
}

StatusOr<std::unique_ptr<SpareMemory>> SpareMemory::Recover(int64_t id, Size size,
                                                            Resources& resources) {
  auto spare = std::make_unique<SpareMemory>();
  spare->size_ = size;
  ASSIGN_OR_RETURN(spare->records_, KeptRegion::Recover(id, resources));
  ASSIGN_OR_RETURN(spare->slots_, KeptRegion::Recover(spare->record().slots_id, resources));
  spare->grant_ = resources.budget.Assume(size.bytes());
  return spare;
}

StageRecord& SpareMemory::StageOf(int64_t chunk) const {
  return *records_.At<StageRecord>(StageOffset(chunk));
}

std::span<uint32_t> SpareMemory::ListOf(int64_t chunk, int64_t first_element, int64_t count) const {
  auto* words = records_.At<uint32_t>(StageOffset(size_.chunks));
  return {words + ListWords(chunk, first_element),
          words + ListWords(chunk + 1, first_element + count)};
}

}  // namespace offloadd
