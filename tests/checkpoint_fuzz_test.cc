// Damages a checkpoint and then mends its checksums, so that the parsers meet the damage.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "storage/checkpoint/reader.h"
#include "storage/io/checksum.h"
#include "tests/mutate.h"

namespace offloadd {
namespace {

namespace fs = std::filesystem;

void Overwrite(const std::string& path, const std::string& bytes) {
  fs::remove(path);  // Quicker than truncating, which ext4 follows with a flush.
  std::ofstream(path) << bytes;
}

class CheckpointFuzz : public testing::Test {
 protected:
  CheckpointFuzz() {
    fs::remove_all(folder_);
    fs::create_directories(folder_ + "/" + manifest_.folder);
    for (const auto& entry :
         fs::directory_iterator(std::string(kSample) + "/" + manifest_.folder)) {
      Overwrite(folder_ + "/" + manifest_.folder + "/" + entry.path().filename().string(),
                ReadWholeFile(entry.path(), 1 << 20).value());
    }
  }

  Status ReadAll(const std::string& manifest) {
    Overwrite(folder_ + "/" + kManifestName, manifest);
    ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder_));
    for (int64_t s = 0; s < std::ssize(reader.manifest().stages); ++s) {
      const Stage& stage = reader.manifest().stages[s];
      RETURN_IF_ERROR(reader.SelectStage(s));
      RETURN_IF_ERROR(reader.ReadExtra(0).status());
      for (int64_t t = 0; t < std::ssize(stage.tensors); ++t) {
        std::vector<char> values(CheckTensor(stage.tensors[t]).value() * 4);
        RETURN_IF_ERROR(reader.Read(t, 2, 0, std::ssize(values) / 4, values.data()));
      }
    }
    return {};
  }

  // Both outcomes must be common, or the fuzzing is too shallow to mean much.
  void Fuzz(int64_t rounds, const std::function<Status(std::mt19937&)>& attempt) {
    std::mt19937 random(1);
    int64_t taken = 0;
    for (int64_t round = 0; round < rounds; ++round) {
      const Status status = attempt(random);
      taken += status.ok() ? 1 : 0;
      if (status.ok()) continue;
      ASSERT_EQ(status.code(), kFileError) << status;
      ASSERT_THAT(std::string(status.message()), testing::HasSubstr(folder_));
    }
    EXPECT_GT(taken, rounds / 500);
    EXPECT_LT(taken, rounds / 2);
  }

  static constexpr char kSample[] = "tests/python/data/checkpoint_v1";
  const std::string folder_ = testing::TempDir() + "/checkpoint";
  Manifest manifest_ = CheckpointReader::Open(kSample).value().manifest();
};

TEST_F(CheckpointFuzz, TheManifest) {
  const std::string whole = manifest_.ToString();
  ASSERT_TRUE(ReadAll(whole).ok());
  Fuzz(FuzzRounds(5000), [&](std::mt19937& random) {
    std::string text = Mutate(whole, random);
    Manifest::Seal(text);
    return ReadAll(text);
  });
}

TEST_F(CheckpointFuzz, TheSafetensorsHeaders) {
  const auto path = [&](int file) {
    return folder_ + "/" + manifest_.folder + "/" + PlaneFileName(kAdamPlanes[file], 0, 1);
  };
  const std::string whole = ReadWholeFile(path(0), 1 << 20).value();
  const size_t padding = whole.find("    ");
  Fuzz(FuzzRounds(3000), [&](std::mt19937& random) {
    std::string bytes = Mutate(whole.substr(0, padding), random);
    bytes.resize(4096, ' ');
    bytes += whole.substr(4096);
    for (int file = 0; file < std::ssize(kAdamPlanes); ++file) {
      Overwrite(path(file), bytes);
      manifest_.stages[0].ranks[1].planes[file] = {std::ssize(bytes), {Checksum(bytes)}};
    }
    return ReadAll(manifest_.ToString());
  });
}

TEST_F(CheckpointFuzz, EveryFlippedBitOfTheManifestIsCaught) {
  const std::string whole = manifest_.ToString();
  for (size_t bit = 0; bit < whole.size() * 8; ++bit) {
    std::string text = whole;
    text[bit / 8] = static_cast<char>(text[bit / 8] ^ 1 << bit % 8);
    ASSERT_FALSE(Manifest::Parse(text, "m").ok()) << bit;
  }
}

TEST_F(CheckpointFuzz, ALaterFormatAsksForAnUpgrade) {
  std::string text = manifest_.ToString();
  text.replace(text.find("\"version\":2"), 11, "\"version\":4");
  Manifest::Seal(text);
  EXPECT_THAT(std::string(ReadAll(text).message()), testing::HasSubstr("format 4: upgrade"));
}

}  // namespace
}  // namespace offloadd
