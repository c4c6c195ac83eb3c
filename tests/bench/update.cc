// A step's work in the daemon, beside the memory limit: a loop that only reads and writes the same
// bytes, in the same kind of memory and threads.
//
// Also takes ranks=N, passes=N, format=N, simd=NAME, nvme=FOLDER, and limit=0 to leave the limit
// out.
#include "kernels/update.h"

#include <cmath>

#include "base/host.h"
#include "server/runtime/resources.h"
#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

using CacheLine = uint32_t __attribute__((vector_size(64)));

// Each step is 32 parameters: two cache lines of each fp32 array, and one of bf16.
#ifdef __x86_64__
__attribute__((target_clones("default", "avx2", "avx512f")))
#endif
void Touch(CacheLine* master, CacheLine* exp_avg, CacheLine* exp_avg_sq, CacheLine* slot, int64_t steps, int ahead) {
  for (int64_t i = 0; i < steps; ++i) {
    for (CacheLine* array : {master, exp_avg, exp_avg_sq}) {
      if (ahead > 0) {
        __builtin_prefetch(array + 2 * (i + ahead));
        __builtin_prefetch(array + 2 * (i + ahead) + 1);
      }
      array[2 * i] ^= 1;
      array[2 * i + 1] ^= 1;
    }
    if (ahead > 0) __builtin_prefetch(slot + i + ahead);
    slot[i] ^= 1;
  }
}

// Arrays like a shard's, with no daemon around them.
class BareArrays {
 public:
  explicit BareArrays(int64_t parameters)
      : shape_{StateSchema(kAdamPlanes), RoundUp(parameters, kTileElements)} {}

  // Some memory systems move zeros faster than real data.
  Status Fill() {
    ASSIGN_OR_RETURN(state_, AllocateRegion("limit", RamBytes(shape_), pool_));
    ASSIGN_OR_RETURN(slots_, AllocateRegion("limit", 2 * shape_.elements, pool_));
    std::vector<BFloat16> values = RandomValues(1 << 20);
    for (BFloat16& value : values) value.bits &= 0x7FFF;
    for (const Region* region : {&state_, &slots_}) {
      for (int64_t at = 0; at < region->size(); at += 2 << 20) {
        memcpy(region->At<char>(at), values.data(),
               std::min<int64_t>(2 << 20, region->size() - at));
      }
    }
    return {};
  }

  // The fastest of the loop with no software prefetching, and with two distances.
  double TimeLimit() {
    double best = INFINITY;
    for (const int ahead : {0, 16, 64}) {
      best =
          std::min(best, Time([&](const UpdateArrays& a) {
                     const auto lines = [](void* array) { return static_cast<CacheLine*>(array); };
                     Touch(lines(a.planes[0]), lines(a.planes[1]), lines(a.planes[2]),
                           lines(a.slot), a.count / 32, ahead);
                   }));
    }
    return best;
  }

  double TimeKernel() {
    return Time([](const UpdateArrays& arrays) {
      UndoRecord undo = {};
      ApplyUpdate({.weight_decay = 0.01, .gradient_scale = 0.5, .step = 10}, arrays, undo);
    });
  }

 private:
  double Time(absl::FunctionRef<void(const UpdateArrays&)> work) {
    const int64_t stride = RamStride(shape_);
    const Clock::time_point start = Clock::now();
    pool_
        .Run(shape_.blocks(),
             [&](int64_t block) {
               const int64_t at = block * StoreShape::kBlockElements;
               float* master = state_.At<float>(4 * at);
               work({{master, master + stride, master + 2 * stride},
                     nullptr,
                     slots_.At<char>(2 * at),
                     DType::kBFloat16,
                     shape_.ElementsIn(block)});
               return Status();
             })
        .IgnoreError();
    return SecondsSince(start);
  }

  const StoreShape shape_;
  Pool pool_{UsableCpus("")};
  Region state_, slots_;
};

// Returns the time of the last pass's deliveries: the norm, and the sum if there is one.
StatusOr<double> DeliverPasses(std::vector<BareShard>& shards, int passes) {
  Clock::time_point start;
  for (int pass = 0; pass < passes; ++pass) {
    for (const BareShard& shard : shards) shard.FillSlots();
    start = Clock::now();
    for (BareShard& shard : shards) RETURN_IF_ERROR(shard.Deliver());
  }
  return SecondsSince(start);
}

Status MeasureUpdate(Bench& bench) {
  const TestDaemon daemon({.nvme_dir = bench.Text("nvme"), .simd = bench.Text("simd")});
  std::vector<BareShard> shards(bench.Number("ranks", 1));
  wire::Open open;
  open.set_world_size(static_cast<int>(shards.size()));
  open.set_accumulate(bench.Number("passes", 1) > 1);
  open.set_state_format(static_cast<wire::StateFormat>(bench.Number("format", 0)));
  open.set_storage(bench.Text("nvme").empty() ? wire::STORAGE_RAM : wire::STORAGE_NVME);
  for (int rank = 0; rank < open.world_size(); ++rank) {
    open.set_rank(rank);
    RETURN_IF_ERROR(shards[rank].Open(daemon.address(), bench.sizes(), open));
  }
  const bool with_limit = bench.Number("limit", 1) != 0;
  BareArrays arrays(bench.parameters());
  if (with_limit) RETURN_IF_ERROR(arrays.Fill());
  while (bench.NextRound(21)) {
    ASSIGN_OR_RETURN(const double norm, DeliverPasses(shards, bench.Number("passes", 1)));
    const Clock::time_point start = Clock::now();
    for (BareShard& shard : shards) RETURN_IF_ERROR(shard.StartUpdate());
    for (const BareShard& shard : shards) RETURN_IF_ERROR(shard.AwaitWeights());
    const double update = SecondsSince(start);
    bench.Record("norm", norm);
    bench.Record("update", update);
    if (!with_limit) continue;
    const double limit = arrays.TimeLimit();
    bench.Record("limit", limit);
    bench.Record("share of the limit", limit / update);
    bench.Record("kernel", arrays.TimeKernel());
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) { return offloadd::RunBench(argc, argv, offloadd::MeasureUpdate); }
