// The small files that lead to an engine's or Trainer's checkpoint, and vouch for its files.
// docs/checkpoints.md gives their formats. Failures are kFileError, and name the file.
#ifndef STORAGE_CHECKPOINT_RECORDS_H_
#define STORAGE_CHECKPOINT_RECORDS_H_

#include "storage/checkpoint/checked_file.h"

namespace offloadd {

// Puts a checksum of the rest before the first key of a JSON object, which has at least one.
std::string SealRecord(std::string_view object);

// The text of a record that matches its checksum, and whose "version" is at most `newest`.
StatusOr<std::string> ReadRecord(const std::string& path, int64_t newest);

// As a record lists a file: {"bytes": N, "checksums": "..."}.
std::string DigestToJson(const FileDigest& digest);
Status CheckFile(const std::string& path, std::string_view digest_json);

// The tag that the folder's file `latest` names. Empty if there is no such file.
StatusOr<std::string> LatestTag(const std::string& folder);

// The text of the pointer in a tag's folder, whose "folder" is a name that a save makes. Empty if
// there is no pointer.
StatusOr<std::string> ReadPointer(const std::string& tagged);

// Whether Trainer got to the end of saving this folder.
StatusOr<bool> TrainerFinished(const std::string& folder);

// Whether the folder is itself one checkpoint: an optimizer's, an engine's tag, or Trainer's.
bool IsCheckpoint(const std::string& folder);

// The folder with the optimizer's manifest, given any of those or a folder of them, of which it
// takes the latest. Empty if there is none.
StatusOr<std::string> FindCheckpoint(const std::string& folder);

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_RECORDS_H_
