// The stores and checkpoints with planes that no rule has, and the places that repeat the table.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <future>

#include "absl/strings/ascii.h"
#include "base/fixed_threads.h"
#include "client/include/offload.h"
#include "proto/limits.h"
#include "proto/plane_figures.h"
#include "storage/checkpoint/reader.h"
#include "storage/checkpoint/writer.h"
#include "storage/state/disk.h"

namespace offloadd {
namespace {

constexpr Plane kOtherPlanes[] = {{"master"}, {"fast", {"BF16", 2}}, {"slow"}, {"peak"}, {"mean"}};
constexpr StateSchema kOtherSchema(kOtherPlanes);
constexpr UpdateRule kOtherRules[] = {{{}, "Other", kOtherSchema}};

// The bytes of some elements of a plane. They differ with the plane and the place.
std::string Pattern(int plane, int64_t first, int64_t count) {
  const int64_t size = kOtherSchema.BytesIn(plane);
  std::string bytes(count * size, 0);
  char* out = bytes.data();
  for (int64_t i = first * size; i < (first + count) * size; ++i) {
    *out++ = static_cast<char>(i % 251 + 41 * plane);
  }
  return bytes;
}

Page PageOf(Store& store, int64_t block) {
  const auto page = std::make_shared<std::promise<StatusOr<Page>>>();
  store.Load(block, true, [page](StatusOr<Page> loaded) { page->set_value(std::move(loaded)); });
  return page->get_future().get().value();
}

Status KeepPage(Store& store, int64_t block, const Page& page) {
  const auto kept = std::make_shared<std::promise<Status>>();
  store.Keep(block, page, 1, [kept](const Status& status) { kept->set_value(status); });
  return kept->get_future().get();
}

TEST(OtherPlanes, KeepTheirBytesInRamAndOnDisk) {
  constexpr int64_t kBlock = StoreShape::kBlockElements;
  const Split split = {{kOtherSchema, 3 * kBlock + 48}, 2};
  EXPECT_EQ(split.whole.bytes(), 18 * split.whole.elements);
  FixedThreads worker(1);
  Disk disk(testing::TempDir(), [&](auto function) { worker.Post(std::move(function)); });
  const UniqueFd file = disk.CreateFile(split.disk()).value();
  const Mapping buffers = Mapping::Create(-1, Disk::BufferBytes(split.disk())).value();
  std::vector<char> ram(RamBytes(split.ram()));
  std::vector<BlockPlace> places(split.disk().blocks());
  // Opening it again empties its buffers, so that the second pass reads the file.
  for (const bool writes : {true, false}) {
    memset(buffers.data(), 0, buffers.size());
    const auto store = JoinStores(
        split, NewRamStore(split.ram(), ram.data()),
        disk.OpenStore(split.disk(), file.get(), places.data(), buffers.data(), 7).value());
    for (int64_t block = 0; block < split.whole.blocks(); ++block) {
      const Page page = PageOf(*store, block);
      for (int plane = 0; plane < kOtherSchema.size(); ++plane) {
        const std::string bytes = Pattern(plane, block * kBlock, split.whole.ElementsIn(block));
        if (writes) memcpy(page.planes[plane], bytes.data(), bytes.size());
        EXPECT_EQ(memcmp(page.planes[plane], bytes.data(), bytes.size()), 0) << block << plane;
      }
      EXPECT_TRUE(!writes || KeepPage(*store, block, page).ok());
    }
  }
}

// Each of two ranks has two slices of a tensor of 100 elements.
Status SaveOtherPlanes(const std::string& folder) {
  Manifest part = {.steps = 1, .stages = {{.tensors = {{}}, .tensor_steps = {1}}}};
  part.stages[0].rule = kOtherRules;
  part.stages[0].settings.set_loss_scale(1);
  wire::Tensor& tensor = part.stages[0].tensors[0];
  tensor.set_name("w");
  tensor.set_dtype(1);
  tensor.add_shape(100);
  const std::vector<Slice> slices[] = {{{"w", 0, 11}, {"w", 40, 77}},
                                       {{"w", 11, 40}, {"w", 77, 100}}};
  CheckpointWriter writers[] = {{folder, {0, 0, {2}}, Seconds(60), kOtherRules},
                                {folder, {0, 1, {2}}, Seconds(60), kOtherRules}};
  ASSIGN_OR_RETURN(const std::string name, writers[0].Begin());
  for (const int rank : {0, 1}) {
    RETURN_IF_ERROR(writers[rank].Join(name));
    RETURN_IF_ERROR(writers[rank].StartFiles(slices[rank], kOtherSchema));
    for (int plane = 0; plane < kOtherSchema.size(); ++plane) {
      for (const Slice& s : slices[rank]) {
        RETURN_IF_ERROR(writers[rank].Append(plane, Pattern(plane, s.begin, s.end - s.begin)));
      }
    }
    RETURN_IF_ERROR(writers[rank].FinishFiles(part, "extra"));
  }
  RETURN_IF_ERROR(writers[0].Conclude({}));
  return writers[1].Conclude({});
}

TEST(OtherPlanes, ComeBackFromACheckpointAcrossItsRanks) {
  const std::string folder = testing::TempDir() + "/other-planes";
  std::filesystem::remove_all(folder);
  ASSERT_EQ(SaveOtherPlanes(folder), Status());
  CheckpointReader reader = CheckpointReader::Open(folder, kOtherRules).value();
  ASSERT_EQ(reader.SelectStage(0), Status());
  for (int plane = 0; plane < kOtherSchema.size(); ++plane) {
    std::string bytes(90 * kOtherSchema.BytesIn(plane), 0);
    ASSERT_EQ(reader.Read(0, plane, 5, 90, bytes.data()), Status());
    EXPECT_EQ(bytes, Pattern(plane, 5, 90));
  }
  EXPECT_EQ(reader.ReadExtra(1).value(), "extra");
  const std::string fast = folder + "/" + reader.manifest().folder + "/fast-0-1.safetensors";
  EXPECT_THAT(ReadSafetensorsJson(fast).value(), testing::HasSubstr(R"("dtype":"BF16")"));
  EXPECT_THAT(std::string(CheckpointReader::Open(folder).status().message()),
              testing::HasSubstr("its optimizer is unknown"));
}

TEST(OtherPlanes, AFetchOfAnyNumberOfThemFitsTheWindowAndHasAWholeBlock) {
  for (int planes = 1; planes <= kMaxPlanes; ++planes) {
    EXPECT_LE(FetchElements(planes) * planes * 4, kFetchWindowBytes);
    EXPECT_GE(FetchElements(planes), StoreShape::kBlockElements);
  }
}

TEST(UpdateRules, HaveTheSameNumbersOnTheWireAndInTheCApi) {
  const int in_c[] = {OFFLOAD_ADAM, OFFLOAD_SGD, OFFLOAD_ADAGRAD, OFFLOAD_LION};
  const char* const names[] = {"Adam", "SGD", "Adagrad", "Lion"};
  for (size_t i = 0; i < std::size(in_c); ++i) EXPECT_STREQ(kUpdateRules[in_c[i]].name, names[i]);
  for (const UpdateRule& rule : kUpdateRules) {
    EXPECT_EQ(wire::Algorithm_Name(static_cast<wire::Algorithm>(rule.algorithm)),
              "ALGORITHM_" + absl::AsciiStrToUpper(rule.name));
  }
}

// Without its fields in proto/offloadd.proto, inspection would show a plane's norm as zero.
TEST(UpdateRules, HaveFieldsForTheFiguresOfEveryPlane) {
  for (const UpdateRule& rule : kRuleVariants) {
    for (const Plane& plane : rule.states) {
      v1::TensorInfo info;
      SetFigures(info, plane.name, {1.5, 7});
      EXPECT_EQ(FiguresOf(info, plane.name).norm, 1.5) << plane.name;
      EXPECT_EQ(FiguresOf(info, plane.name).non_finite, 7) << plane.name;
    }
  }
}

}  // namespace
}  // namespace offloadd
