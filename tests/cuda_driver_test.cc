#include "client/device/cuda_driver.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace offloadd {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

std::string Mismatch(int built, int driver, int architecture) {
  CudaBuild build = {built, {75, 80, 90, 100, 120}};
  if (built < 13000) build.architectures.insert(build.architectures.begin(), 70);
  return CudaMismatch(build, {.version = driver, .gpus = {{"a GPU", architecture}}}, 0);
}

TEST(CudaMismatch, Cuda12RunsOnOldAndNewDriversFromTheV100On) {
  for (const int driver : {12000, 12020, 12090, 13000, 14000}) {
    for (const int gpu : {70, 75, 80, 86, 89, 90, 100, 103, 120, 121})
      EXPECT_EQ(Mismatch(12090, driver, gpu), "") << driver << " " << gpu;
  }
}

TEST(CudaMismatch, NamesAnOldDriver) {
  EXPECT_THAT(Mismatch(13000, 12020, 80), AllOf(HasSubstr("CUDA 13.0"), HasSubstr("CUDA 12.2"),
                                                HasSubstr("580"), HasSubstr("OFFLOADD_CUDA=1")));
  EXPECT_THAT(Mismatch(12090, 11040, 80), AllOf(HasSubstr("525"), Not(HasSubstr("OFFLOADD_CUDA"))));
}

TEST(CudaMismatch, NamesAGpuThatHasNoCode) {
  EXPECT_THAT(Mismatch(13000, 13000, 70), AllOf(HasSubstr("7.0"), HasSubstr("OFFLOADD_CUDA=1")));
  EXPECT_THAT(Mismatch(12090, 13000, 61), HasSubstr("needs 7.0 or later"));
  EXPECT_THAT(Mismatch(12090, 13000, 110), HasSubstr("add it to the architectures"));
}

TEST(CudaMismatch, ALaterGpuNeedsADriverThatCanCompileThePtx) {
  EXPECT_EQ(Mismatch(12090, 13000, 130), "");
  EXPECT_THAT(Mismatch(13020, 13000, 130), HasSubstr("upgrade the driver"));
}

}  // namespace
}  // namespace offloadd
