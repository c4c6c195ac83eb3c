// What a checkpoint holds, and the names of its files. docs/checkpoints.md gives the format.
#ifndef STORAGE_CHECKPOINT_MANIFEST_H_
#define STORAGE_CHECKPOINT_MANIFEST_H_

#include <span>
#include <string>
#include <vector>

#include "proto/checks.h"
#include "storage/checkpoint/checked_file.h"

namespace offloadd {

inline constexpr char kManifestName[] = "offloadd-manifest.json";
inline constexpr int64_t kMaxManifestBytes = 1 << 30;

// The files that one rank wrote.
struct RankFiles {
  std::vector<FileDigest> planes;  // In the order of the rule's schema.
  FileDigest extra;                // If it has no bytes, the file does not exist.
};

// One model-parallel rank's part of the job.
struct Stage {
  std::vector<wire::Tensor> tensors;
  std::vector<int64_t> tensor_steps;
  wire::Prepare settings;                              // Without `extra`.
  std::vector<RankFiles> ranks;                        // By data-parallel rank.
  const UpdateRule* rule = &RuleOf(Algorithm::kAdam);  // Never null, and not owned.
};

struct Manifest {
  // Only a checkpoint that needs it has version 3, so that older releases can read the others.
  static constexpr int kVersion = 3;

  // Takes any bytes. `path` is for messages. Each stage must name one of `rules`, which outlive
  // the result.
  static StatusOr<Manifest> Parse(std::string text, const std::string& path,
                                  std::span<const UpdateRule> rules = kRuleVariants);
  std::string ToString() const;

  // Writes the checksum of a manifest's text into it. False if the text has no place for one.
  static bool Seal(std::string& text);

  // The `folder` of the manifest that starts with `head`, or nothing. Checks nothing else.
  static constexpr int64_t kHeadBytes = 256;
  static std::string FolderIn(std::string_view head);

  std::string folder;  // Of the data files, beside the manifest.
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  std::vector<Stage> stages;
  bool may_have_ranges = false;  // In its slices.
};

// A data folder's name holds the number of the save, which counts from 1 within a checkpoint.
std::string DataFolderName(int64_t number, uint64_t random);
int64_t SaveNumberOf(std::string_view name);  // Zero if it is not such a name.

std::string PlaneFileName(const Plane& plane, int64_t stage, int64_t rank);
std::string ExtraFileName(int64_t stage, int64_t rank);

// Elements of a flattened tensor, which a data file holds under the key "NAME[BEGIN:END]". With
// ranges it is "NAME[DIMENSION:BEGIN:END,...|BEGIN:END]", and they are elements of that Selection.
struct Slice {
  static StatusOr<Slice> FromKey(const std::string& key);
  std::string Key() const;

  std::string name;
  int64_t begin = 0, end = 0;
  std::vector<int64_t> ranges;
};

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_MANIFEST_H_
