// The update, from sending the commit to hearing that the last weight is ready, beside the memory
// limit: a loop that only reads and writes the same bytes, in the same kind of memory and threads.
#include "kernels/update.h"

#include <cmath>

#include "proto/host.h"
#include "server/resources.h"
#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

constexpr int kRounds = 21;

using Line = uint32_t __attribute__((vector_size(64)));

// Each step is 32 parameters: two cache lines of each fp32 array, and one of bf16.
#ifdef __x86_64__
__attribute__((target_clones("default", "avx2", "avx512f")))
#endif
void Touch(Line* master, Line* exp_avg, Line* exp_avg_sq, Line* slot, int64_t steps, bool prefetch) {
  for (int64_t i = 0; i < steps; ++i) {
    for (Line* array : {master, exp_avg, exp_avg_sq}) {
      if (prefetch) {
        __builtin_prefetch(array + 2 * i + 32);
        __builtin_prefetch(array + 2 * i + 33);
      }
      array[2 * i] ^= 1;
      array[2 * i + 1] ^= 1;
    }
    if (prefetch) __builtin_prefetch(slot + i + 16);
    slot[i] ^= 1;
  }
}

// The faster of the loop with and without software prefetching.
StatusOr<double> TimeLimit(Pool& pool, const Region& state, const Region& slots,
                           int64_t parameters) {
  const int64_t stride = RamStride({3, parameters});
  double best = INFINITY;
  for (const bool prefetch : {false, true}) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(pool.Run(parameters / StoreShape::kBlockElements, [&](int64_t chunk) {
      const int64_t at = chunk * StoreShape::kBlockElements;
      Touch(state.At<Line>(4 * at), state.At<Line>(4 * (stride + at)),
            state.At<Line>(4 * (2 * stride + at)), slots.At<Line>(2 * at),
            StoreShape::kBlockElements / 32, prefetch);
      return Status();
    }));
    best = std::min(best, SecondsSince(start));
  }
  return best;
}

Status Measure(int64_t parameters) {
  const TestDaemon daemon;
  Pool pool(UsableCpus(""));
  BareShard shard;
  RETURN_IF_ERROR(shard.Open(daemon.address(), parameters));
  ASSIGN_OR_RETURN(const Region state, AllocateRegion("limit", RamBytes({3, parameters}), pool));
  ASSIGN_OR_RETURN(const Region slots, AllocateRegion("limit", 2 * parameters, pool));
  const std::vector<BFloat16> gradient = RandomValues(shard.plan.bucket_elements());
  // Some memory systems move zeros faster than real data.
  for (const Region* region : {&state, &slots}) {
    for (int64_t at = 0; at < region->size(); at += 2 << 20)
      memcpy(region->At<char>(at), gradient.data(),
             std::min<int64_t>(2 << 20, region->size() - at));
  }
  Samples limit, update, ratio;
  for (int round = 0; round <= kRounds; ++round) {
    RETURN_IF_ERROR(DeliverAndPrepare(shard, gradient, round + 1));
    ASSIGN_OR_RETURN(const double theirs, TimeLimit(pool, state, slots, parameters));
    ASSIGN_OR_RETURN(const double ours, TimeUpdate(shard, round + 1));
    if (round == 0) continue;
    limit.Add(theirs);
    update.Add(ours);
    ratio.Add(theirs / ours);
  }
  const double gigabytes = 28e-9 * static_cast<double>(parameters);
  absl::PrintF("%d bf16 parameters, %d threads, %s; medians (quartiles) of %d rounds\n", parameters,
               pool.threads(), SimdTargetName(), kRounds);
  absl::PrintF("memory limit  %s ms, %.1f GB/s\n", limit.Summary(1e3), gigabytes / limit.median());
  absl::PrintF("update        %s ms, %.1f GB/s\n", update.Summary(1e3),
               gigabytes / update.median());
  absl::PrintF("share of the limit  %s\n", ratio.Summary());
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  return offloadd::Finish(offloadd::Measure(offloadd::ParametersFrom(argc, argv)));
}
