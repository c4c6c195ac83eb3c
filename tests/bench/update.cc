// The update, from sending the commit to hearing that the last weight is ready, beside the memory
// limit: a loop that only reads and writes the same bytes, in the same kind of memory and threads.
#include <cmath>

#include "kernels/adam.h"
#include "server/extent.h"
#include "server/host.h"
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
  double best = INFINITY;
  for (const bool prefetch : {false, true}) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(pool.Run(parameters / Chunk::kElements, [&](int64_t chunk, int) {
      const int64_t at = chunk * Chunk::kElements;
      Touch(state.At<Line>(4 * at), state.At<Line>(4 * (parameters + at)),
            state.At<Line>(4 * (2 * parameters + at)), slots.At<Line>(2 * at),
            Chunk::kElements / 32, prefetch);
      return Status();
    }));
    best = std::min(best, SecondsSince(start));
  }
  return best;
}

Status DeliverAndPrepare(BareShard& shard, const std::vector<BFloat16>& gradient,
                         int64_t sequence) {
  for (const Bucket& bucket : shard.plan.buckets()) {
    memcpy(shard.transport->Window(bucket.slice, 0), gradient.data(), bucket.slice.bytes);
  }
  wire::Request request;
  wire::Reply reply;
  request.mutable_deliver()->set_end(shard.plan.segment_count());
  request.mutable_deliver()->set_number(sequence);
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  request.mutable_prepare()->set_sequence(sequence);
  request.mutable_prepare()->set_loss_scale(1);
  wire::Group& group = *request.mutable_prepare()->add_groups();
  group.set_lr(1e-3);
  group.set_beta1(0.9);
  group.set_beta2(0.999);
  group.set_eps(1e-8);
  group.set_weight_decay(0.01);
  group.set_decoupled(true);
  return shard.transport->Call(request, reply);
}

StatusOr<double> TimeUpdate(BareShard& shard, int64_t sequence) {
  wire::Request request;
  wire::Reply reply;
  request.mutable_commit()->set_epoch(shard.transport->epoch());
  request.mutable_commit()->set_sequence(sequence);
  request.mutable_commit()->set_scale(0.5);
  request.mutable_commit()->set_updated(Flags(kLayers, 1));
  const Clock::time_point start = Clock::now();
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  request.mutable_await()->set_end(shard.plan.segment_count());
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  return SecondsSince(start);
}

Status Measure(int64_t parameters) {
  const TestDaemon daemon;
  Pool pool(UsableCpus(""));
  BareShard shard;
  RETURN_IF_ERROR(shard.Open(daemon.address(), parameters));
  ASSIGN_OR_RETURN(const Region state, AllocateRegion("limit", 12 * parameters, pool));
  ASSIGN_OR_RETURN(const Region slots, AllocateRegion("limit", 2 * parameters, pool));
  const std::vector<BFloat16> gradient = RandomValues(shard.plan.bucket_elements());
  // Some memory systems move zeros faster than real data.
  for (const Region* region : {&state, &slots}) {
    for (int64_t at = 0; at < region->size(); at += 2 << 20)
      memcpy(region->At<char>(at), gradient.data(), 2 << 20);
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
