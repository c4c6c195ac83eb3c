// Writing a checkpoint from many ranks, which meet only in the folder.
//
// Each save has a data folder of its own, so it never touches the one before. A rank syncs its
// files there and then leaves a receipt. The leader joins the receipts into a manifest, renames
// that into place, which is the commit, and only then removes the earlier data.
//
// Of two saves to one folder at once, the later wins and the earlier fails, wherever either is
// suspended. The folder's lock only lets a short one finish first.
#ifndef STORAGE_CHECKPOINT_WRITER_H_
#define STORAGE_CHECKPOINT_WRITER_H_

#include <atomic>
#include <functional>

#include "base/clock.h"
#include "storage/checkpoint/manifest.h"

namespace offloadd {

// One rank's side of one save. One thread at a time. Failures are kFileError. After one, call only
// Conclude, which tells the other ranks. The folder always holds the earlier checkpoint or this
// one.
class CheckpointWriter {
 public:
  struct Position {
    int64_t stage = 0, rank = 0;       // The leader has both zero.
    std::vector<int64_t> stage_sizes;  // The ranks in each stage.
  };

  // `timeout` bounds each wait for other ranks. Every stage's rule is one of `rules`, which outlive
  // the writer.
  CheckpointWriter(std::string folder, Position position, Seconds timeout,
                   std::span<const UpdateRule> rules = kRuleVariants)
      : folder_(std::move(folder)),
        position_(std::move(position)),
        timeout_(timeout),
        rules_(rules) {}
  ~CheckpointWriter();

  // The leader makes a data folder and returns its name. Others return "".
  StatusOr<std::string> Begin();

  // Every rank then joins the leader's data folder.
  Status Join(const std::string& name);

  // Writes the head of a file for each plane. The values of `slices` must then be appended to each,
  // in order and in the plane's encoding.
  Status StartFiles(const std::vector<Slice>& slices, StateSchema schema);
  Status Append(int plane, std::string_view values) { return writers_[plane].Append(values); }

  // Syncs this rank's files and leaves its receipt. `part` has the steps and this rank's stage,
  // without `ranks`. Its tensors are needed only from the stage's first rank.
  Status FinishFiles(Manifest part, std::string_view extra);

  // Given how this rank's part went, returns once the checkpoint is durable or has failed.
  Status Conclude(const Status& mine);

  // Ends the waits for other ranks. Any thread may call it.
  void Cancel() { cancelled_ = true; }

 private:
  bool leads() const { return position_.stage == 0 && position_.rank == 0; }
  std::string PathOf(const std::string& file) const { return folder_ + "/" + name_ + "/" + file; }
  Status StartFile(const std::string& name, std::string_view head);
  StatusOr<std::string> CommittedName() const;
  StatusOr<std::vector<std::string>> OtherSaves() const;  // The names of their data folders.
  bool IsEarlier(const std::string& name) const;
  Status SupersedeEarlierSaves() const;
  Status CheckNotSuperseded() const;

  using Ready = std::function<StatusOr<bool>(const std::vector<std::string>& names)>;
  Status Await(const std::string& what, const Ready& ready) const;
  StatusOr<Manifest> CollectReceipts() const;
  Status Commit();
  Status AwaitCommit() const;
  void Withdraw(const Status& why);

  const std::string folder_;
  const Position position_;
  const Seconds timeout_;
  const std::span<const UpdateRule> rules_;
  UniqueFd lock_;
  std::vector<std::string> unsynced_folders_;
  std::string name_;
  std::vector<std::string> file_paths_;  // Of this rank's data files, whole or not.
  std::vector<CheckedWriter> writers_;
  std::atomic<bool> cancelled_ = false;
  bool has_receipt_ = false;
  bool renaming_ = false;  // The manifest may be in place.
};

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_WRITER_H_
