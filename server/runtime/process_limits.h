// The process's descriptors, address space and threads. Their limits are read at each call, since
// they can be changed while it runs.
#ifndef SERVER_RUNTIME_PROCESS_LIMITS_H_
#define SERVER_RUNTIME_PROCESS_LIMITS_H_

#include "base/host.h"
#include "base/status.h"

namespace offloadd {

// Who wants descriptors or address space. Each must leave this many shares of them free, so the
// later ones run out first, and what running jobs need for their steps and saves is never taken.
enum class Claimant {
  kSession = 1,           // A connection to the descriptor socket, which may be for a save.
  kGrpcConnection = 2,    // May be a remote trainer's, or an operator's who wants to drop a job.
  kNewJob = 3,            // Also more tensors, accumulators and exports.
  kSilentConnection = 4,  // One that has not said what it wants.
};

// kResourceExhausted names the limit.
Status CheckDescriptorsFor(Claimant claimant);
Status CheckAddressSpaceFor(Claimant claimant);
Status CheckProcessLimitsFor(Claimant claimant);

// What a new job may map.
Headroom AddressSpaceHeadroom();

// How many threads could start now, up to `wanted`. It finds out by starting them, since other
// processes share the limits.
int StartableThreads(int wanted);

Status NoThreads();

}  // namespace offloadd

#endif  // SERVER_RUNTIME_PROCESS_LIMITS_H_
