#ifndef STORAGE_CHECKPOINT_READER_H_
#define STORAGE_CHECKPOINT_READER_H_

#include <array>
#include <list>
#include <unordered_map>

#include "proto/selection.h"
#include "storage/checkpoint/manifest.h"
#include "storage/checkpoint/safetensors.h"

namespace offloadd {

// Reads any range of any tensor, whatever the ranks that saved it. One thread at a time. Every byte
// that it gives out has matched its checksum. Failures are kFileError, and name the file.
class CheckpointReader {
 public:
  // Reads the manifest only. It must name some of `rules`, which outlive the reader.
  static StatusOr<CheckpointReader> Open(const std::string& folder,
                                         std::span<const UpdateRule> rules = kRuleVariants);

  // The folder itself or, of those directly in it, the one with a checkpoint of the most steps.
  // Empty if there is none.
  static StatusOr<std::string> FindNewest(const std::string& folder);

  const Manifest& manifest() const { return manifest_; }

  // Chooses the stage that the calls below read. Checks that its files exist and have their sizes,
  // and that their slices make up each tensor exactly.
  Status SelectStage(int64_t stage);

  // `tensor` indexes the stage's list, and the range lies within it. `plane` indexes the schema of
  // the stage's rule, and `to` receives the elements in that plane's encoding.
  Status Read(int64_t tensor, int plane, int64_t offset, int64_t count, char* to);
  // The same for one of the rule's states, which `to` receives as fp32.
  Status ReadState(int64_t tensor, int state, int64_t offset, int64_t count, char* to);
  // Reads that range of the first `planes` planes, and keeps nothing.
  Status Verify(int64_t tensor, int planes, int64_t offset, int64_t count);
  StatusOr<std::string> ReadExtra(int64_t rank);

 private:
  struct Place {
    Selection selection;
    int64_t begin, end;  // Elements of that.
    int64_t rank;
    int64_t position;  // The elements that come before it in each of the rank's plane files.
  };
  static constexpr int kExtraFile = -1;
  struct OpenFile {
    int file;  // The index of a plane, or kExtraFile.
    int64_t rank;
    CheckedReader reader;
  };

  const Stage& stage() const { return manifest_.stages[stage_]; }
  StateSchema schema() const { return stage().rule->schema; }
  StatusOr<CheckedReader*> ReaderOf(int file, int64_t rank);
  StatusOr<std::string> HeaderOf(int plane, int64_t rank);
  StatusOr<std::vector<SafetensorsEntry>> EntriesOf(int plane, int64_t rank,
                                                    std::string_view header);
  Status IndexRank(int64_t rank, const std::unordered_map<std::string, int64_t>& tensors);

  std::string folder_;
  Manifest manifest_;
  int64_t stage_ = 0;
  std::vector<std::vector<Place>> places_;  // For each tensor.
  std::vector<std::array<int64_t, kMaxPlanes>>
      starts_;                // By rank: where each plane file's values begin.
  std::list<OpenFile> open_;  // The most recently used first.
};

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_READER_H_
