// For tests: a group of ranks that are threads of one process, on the host.
#ifndef CLIENT_CONSENSUS_TEST_RANKS_H_
#define CLIENT_CONSENSUS_TEST_RANKS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "client/consensus/rank_exchange.h"

#define EXPECT_OK(status) EXPECT_EQ(status, absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ(status, absl::OkStatus())

namespace offloadd {

MATCHER_P(IsRefusalWith, text, "") {
  return IsRefusal(arg) && arg.message().find(text) != std::string::npos;
}

// One rank of the group. Collectives whose sizes differ between the ranks fail the test, where a
// real group would hang or mix up the bytes.
class TestRank {
 public:
  enum class Group { kData, kModel };

  // Runs `main` on a thread for each rank.
  static void Run(int size, const std::function<void(TestRank&)>& main,
                  Group group = Group::kData) {
    Shared shared = {std::barrier<>(size), std::vector<std::span<char>>(size), group};
    std::vector<std::jthread> threads(size);
    for (int rank = 0; rank < size; ++rank) {
      threads[rank] = std::jthread([&, rank] {
        TestRank self(shared, rank);
        main(self);
        shared.barrier.arrive_and_drop();
      });
    }
  }

  std::unique_ptr<JobContext> NewContext() {
    std::unique_ptr<Collective> data = std::make_unique<Member>(*this);
    std::unique_ptr<Collective> model = NewOneRank();
    if (shared_.group == Group::kModel) std::swap(data, model);
    return std::make_unique<JobContext>(NewHostDevice(), std::move(data), std::move(model),
                                        WaitLimit{Seconds(60)});
  }

  const int rank;
  int all_gathers = 0;
  bool loses_all_gathers = false;  // They report success, and bring nothing.

 private:
  struct Shared {
    std::barrier<> barrier;
    std::vector<std::span<char>> buffers;  // Each rank's, with the size of one part.
    Group group;
  };

  class Member final : public Collective {
   public:
    explicit Member(TestRank& self)
        : Collective(self.rank, static_cast<int>(self.shared_.buffers.size())), self_(self) {}

    // Only for fp32.
    Status ReduceScatter(void* buffer, int64_t count, DType /*dtype*/, Stream /*stream*/) override {
      float* mine = static_cast<float*>(buffer) + rank() * count;
      return WithEachOther(buffer, count * 4, [&](int /*other*/, const char* theirs) {
        const float* part = reinterpret_cast<const float*>(theirs) + rank() * count;
        for (int64_t i = 0; i < count; ++i) mine[i] += part[i];
      });
    }

    Status AllGather(void* buffer, int64_t bytes, Stream /*stream*/) override {
      ++self_.all_gathers;
      return WithEachOther(buffer, bytes, [&](int other, const char* theirs) {
        if (self_.loses_all_gathers) return;
        memcpy(static_cast<char*>(buffer) + other * bytes, theirs + other * bytes, bytes);
      });
    }

   private:
    Status WithEachOther(void* buffer, int64_t part_bytes,
                         absl::FunctionRef<void(int, const char*)> visit) {
      Shared& shared = self_.shared_;
      shared.buffers[rank()] = {static_cast<char*>(buffer), static_cast<size_t>(part_bytes)};
      shared.barrier.arrive_and_wait();
      bool equal = true;
      for (const std::span<char> theirs : shared.buffers) equal &= std::ssize(theirs) == part_bytes;
      for (int other = 0; equal && other < size(); ++other) {
        if (other != rank()) visit(other, shared.buffers[other].data());
      }
      shared.barrier.arrive_and_wait();
      shared.buffers[rank()] = {};
      EXPECT_TRUE(equal) << "the ranks' collectives differ in size";
      return equal ? Status() : absl::AbortedError("unequal collectives");
    }

    TestRank& self_;
  };

  TestRank(Shared& shared, int index) : rank(index), shared_(shared) {}

  Shared& shared_;
};

// A rank's context and exchange, with no daemon.
struct TestExchange {
  explicit TestExchange(TestRank& rank) : context(rank.NewContext()), exchange(*context) {
    EXPECT_OK(context->Start());
    EXPECT_OK(exchange.Start());
  }

  const std::unique_ptr<JobContext> context;
  RankExchange exchange;
};

}  // namespace offloadd

#endif  // CLIENT_CONSENSUS_TEST_RANKS_H_
