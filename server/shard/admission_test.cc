#include "server/shard/admission.h"

#include <memory>
#include <vector>

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class AdmissionTest : public testing::Test {
 protected:
  Shard& NewShard(const std::string& fields) {
    return *shards_.emplace_back(
        Shard::Create(Text{"world_size: 2 " + fields}, 0, machine_).value());
  }

  Resources machine_{64 << 20, AmpleHeadroom, 1, ""};
  std::vector<std::shared_ptr<Shard>> shards_;
  Shutdown shutdown_;
  Admission admission_{[this] { return shards_; }, Seconds(60), shutdown_};
};

TEST_F(AdmissionTest, RamIsSharedWithTheJobsShardsThatHaveNotTakenTheirs) {
  Shard& first = NewShard("job_id: 1 storage: STORAGE_AUTO");
  Shard& second = NewShard("job_id: 1 rank: 1 storage: STORAGE_AUTO");
  NewShard("job_id: 2 storage: STORAGE_AUTO");
  std::vector<int> sharers;
  for (Shard* shard : {&first, &second}) {
    EXPECT_OK(admission_.AdmitShare(*shard, [&](RamShare share) {
      sharers.push_back(share.sharers);
      const absl::MutexLock lock(shard->trainer_mutex());
      return shard->AfterUpdate([&](ShardParts& parts) { return ReserveSums(parts, share); });
    }));
  }
  EXPECT_THAT(sharers, testing::ElementsAre(2, 1));
}

TEST_F(AdmissionTest, ARefusalIsTriedAgainOnceAJobInItsGracePeriodIsFreed) {
  NewShard("job_id: 1").attachment().LoseConnection();
  const int64_t held = shards_[0]->Summarize().memory_bytes;
  std::vector<int64_t> offered;
  EXPECT_OK(admission_.Admit(Text{}, [&](int64_t bytes) {
    offered.push_back(bytes);
    shards_.clear();
    return bytes == 0 ? Status() : absl::ResourceExhaustedError("full");
  }));
  EXPECT_THAT(offered, testing::ElementsAre(held, 0));
}

TEST_F(AdmissionTest, AShutdownEndsTheWaitAndHoldsBackCommits) {
  NewShard("job_id: 1").attachment().LoseConnection();
  EXPECT_TRUE(shutdown_.AllowsCommit());
  shutdown_.Run([this] { return shards_; });
  EXPECT_FALSE(shutdown_.AllowsCommit());
  const auto refuse = [](int64_t /*bytes*/) { return absl::ResourceExhaustedError("full"); };
  EXPECT_FAILS(admission_.Admit(Text{}, refuse), "freed within 60 s");
}

}  // namespace
}  // namespace offloadd
