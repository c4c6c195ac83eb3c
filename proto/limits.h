// What both ends of a session agree on. docs/operating.md lists the limits for users.
#ifndef PROTO_LIMITS_H_
#define PROTO_LIMITS_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/socket.h"  // For kMaxMessageBytes.

namespace offloadd {

inline constexpr char kVersion[] = "0.7.0";
inline constexpr int kProtocolVersion = 5;

inline constexpr int64_t kMaxTensors = 1 << 20;
inline constexpr int64_t kMaxSegments = 1 << 21;
inline constexpr int64_t kMaxExtents = 4096;
inline constexpr int64_t kMaxGroups = 1 << 16;
inline constexpr int64_t kMaxNameBytes = 1024;
inline constexpr int64_t kMaxDimensions = 32;
inline constexpr int64_t kMaxRanges = 1024;  // In a rank's part of one tensor.
inline constexpr int64_t kMaxElements = int64_t{1} << 44;
inline constexpr int64_t kMaxSteps = int64_t{1} << 53;
inline constexpr int64_t kMaxExtraBytes = 16 << 20;
inline constexpr int64_t kMaxLoadFolderBytes = 8 << 10;
inline constexpr int64_t kMaxPieceBytes = 1 << 20;  // Of the data in a Put, Get, Read or Write.
inline constexpr int64_t kMaxBatchBytes = 3 << 20;
inline constexpr int64_t kMaxBatchWrites = 4096;
inline constexpr int64_t kMaxFetchElements = 1 << 19;
inline constexpr int64_t kFetchWindowBytes = 6 << 20;

// The most elements of each plane that one Fetch of so many planes returns, as fp32.
constexpr int64_t FetchElements(int64_t planes) {
  return std::min(kMaxFetchElements, kFetchWindowBytes / (planes * int64_t{sizeof(float)}));
}

inline constexpr int64_t kDefaultBucketElements = 1 << 23;

// What admission sets aside for the daemon's own code, threads and message buffers; and for each
// shard's batch of writes, as it arrives and as it is parsed, or the window of a save.
inline constexpr int64_t kDaemonOwnBytes = 32 << 20;
inline constexpr int64_t kSessionBytes = 2 * kMaxBatchBytes + kMaxPieceBytes;

// Either end of a TCP connection gives up on a peer that has been silent for twice this long.
inline constexpr int kKeepaliveMs = 30'000;

// A job without a name outlives its TCP connection by this long, or by --keep-jobs if that is less.
inline constexpr int kTcpGraceSeconds = 60;

inline constexpr char kOnlyInspectsMessage[] = "this token is only for inspection";

// The daemon's exit status when another has its socket: the library has lost a race to start one.
inline constexpr int kSocketTaken = 3;

inline std::string DescriptorSocketPath(const std::string& socket) { return socket + ".fd"; }

// Held by the daemon. It is not empty if a daemon that ends will be replaced.
inline std::string LockFilePath(const std::string& socket) { return socket + ".lock"; }

}  // namespace offloadd

#endif  // PROTO_LIMITS_H_
