#ifndef SERVER_RPC_TRAINER_REQUESTS_H_
#define SERVER_RPC_TRAINER_REQUESTS_H_

#include "absl/synchronization/mutex.h"
#include "server/runtime/caller.h"
#include "server/shard/admission.h"
#include "server/shard/shard.h"

namespace offloadd {

// Passes one request of the shard's trainer to the part that serves it, whose header says what a
// failure leaves. For an Add it sets `exchange_fd`, if the caller takes descriptors.
Status ServeTrainer(Shard& shard, Admission& admission, const Caller& caller,
                    const wire::Request& request, wire::Reply& reply, UniqueFd& exchange_fd)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.trainer_mutex());

}  // namespace offloadd

#endif  // SERVER_RPC_TRAINER_REQUESTS_H_
