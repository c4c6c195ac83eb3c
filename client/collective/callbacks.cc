#include "client/collective/collective.h"

namespace offloadd {
namespace {

class OneRank final : public Collective {
 public:
  OneRank() : Collective(0, 1) {}
  Status ReduceScatter(void* /*buffer*/, int64_t /*part_elements*/, DType /*dtype*/,
                       Stream /*stream*/) override {
    return {};
  }
  Status AllGather(void* /*buffer*/, int64_t /*part_bytes*/, Stream /*stream*/) override {
    return {};
  }
};

class Callbacks final : public Collective {
 public:
  explicit Callbacks(const offload_collective& callbacks)
      : Collective(callbacks.rank, callbacks.size), callbacks_(callbacks) {}

  Status ReduceScatter(void* buffer, int64_t part_elements, DType dtype, Stream stream) override {
    if (callbacks_.reduce_scatter(callbacks_.context, buffer, part_elements,
                                  static_cast<offload_dtype>(dtype), stream) == 0) {
      return {};
    }
    return absl::AbortedError("the reduce-scatter with the other ranks failed");
  }

  Status AllGather(void* buffer, int64_t part_bytes, Stream stream) override {
    if (callbacks_.all_gather(callbacks_.context, buffer, part_bytes, stream) == 0) return {};
    return absl::AbortedError("the all-gather with the other ranks failed");
  }

 private:
  const offload_collective callbacks_;
};

}  // namespace

std::unique_ptr<Collective> NewOneRank() { return std::make_unique<OneRank>(); }

StatusOr<std::unique_ptr<Collective>> NewCallbacks(const offload_collective& callbacks) {
  if (callbacks.rank < 0 || callbacks.rank >= callbacks.size) {
    return Invalid("rank ", callbacks.rank, " is not in a group of ", callbacks.size);
  }
  if (callbacks.size == 1) return NewOneRank();
  if (callbacks.all_gather == nullptr) return Invalid("a group needs an all_gather callback");
  return std::make_unique<Callbacks>(callbacks);
}

}  // namespace offloadd
