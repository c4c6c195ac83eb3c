// The daemon's update of the same elements, as two ranks hold them in different ways. It prints
// each way's time over that of plain data parallelism. It takes format=N and rounds=N.
#include <functional>

#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

constexpr int kRanks = 2, kTensors = 16;
constexpr int64_t kElements = 2048 * 2048, kHalf = kElements / 2;

struct Placement {
  const char* name;
  int64_t columns;
  // The ranges that a rank selects. Without this function, the library cuts the tensors itself.
  std::function<std::vector<int64_t>(int64_t rank)> ranges;
};

std::vector<int64_t> Slice(int64_t dimension, int64_t index, int64_t length) {
  return {dimension, index * length, (index + 1) * length};
}

std::vector<Placement> Placements() {
  return {
      {"plain", 2048, nullptr},
      {"plain again", 2048, nullptr},  // It shows how far two equal jobs differ.
      {"Replicate()", 2048, [](int64_t) { return std::vector<int64_t>(); }},
      {"Shard(0)", 2048, [](int64_t rank) { return Slice(0, rank, 1024); }},
      {"strided in dimension 0", 2048,
       [](int64_t r) {
         return std::vector{0L, 512 * r, 512 * (r + 1), 0L, 512 * (r + 2), 512 * (r + 3)};
       }},
      {"Shard(1), in rows of 1,024", 2048, [](int64_t rank) { return Slice(1, rank, 1024); }},
      {"Shard(1), in rows of 128", 256, [](int64_t rank) { return Slice(1, rank, 128); }},
  };
}

class TwoRanks {
 public:
  Status Open(const TestDaemon& daemon, const Placement& placement, wire::Open open) {
    open.set_world_size(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      std::vector<TensorSpec> tensors =
          BareShard::Tensors(std::vector(kTensors, kElements / placement.columns));
      for (TensorSpec& tensor : tensors) {
        tensor.description.add_shape(placement.columns);
        if (!placement.ranges) continue;
        tensor.ranges = placement.ranges(rank);
        tensor.part = {tensor.ranges.empty() ? rank * kHalf : 0, kHalf};
      }
      open.set_rank(rank);
      RETURN_IF_ERROR(shards_[rank].Open(daemon.address(), std::move(tensors), open));
    }
    return {};
  }

  StatusOr<double> TimeUpdate() {
    for (const BareShard& shard : shards_) shard.FillSlots();
    for (BareShard& shard : shards_) RETURN_IF_ERROR(shard.Deliver());
    const Clock::time_point start = Clock::now();
    for (BareShard& shard : shards_) RETURN_IF_ERROR(shard.StartUpdate());
    for (const BareShard& shard : shards_) RETURN_IF_ERROR(shard.AwaitWeights());
    return SecondsSince(start);
  }

 private:
  BareShard shards_[kRanks];
};

Status MeasureMeshUpdate(Bench& bench) {
  const TestDaemon daemon;
  const std::vector<Placement> placements = Placements();
  std::vector<TwoRanks> jobs(placements.size());
  wire::Open open;
  open.set_state_format(static_cast<wire::StateFormat>(bench.Number("format", 0)));
  for (size_t j = 0; j < jobs.size(); ++j)
    RETURN_IF_ERROR(jobs[j].Open(daemon, placements[j], open));
  std::vector<size_t> order(jobs.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<double> seconds(jobs.size());
  for (std::minstd_rand random(1); bench.NextRound(bench.Number("rounds", 101));) {
    std::ranges::shuffle(order, random);
    for (const size_t j : order) {
      ASSIGN_OR_RETURN(seconds[j], jobs[j].TimeUpdate());
    }
    bench.Record("seconds of plain", seconds[0]);
    for (size_t j = 1; j < jobs.size(); ++j)
      bench.Record(placements[j].name, seconds[j] / seconds[0]);
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  return offloadd::RunBench(argc, argv, offloadd::MeasureMeshUpdate);
}
