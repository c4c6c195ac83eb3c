// Joins answers about parts of a job: a daemon's shards, or several daemons'.
#ifndef PROTO_MERGE_H_
#define PROTO_MERGE_H_

#include "proto/offloadd.pb.h"

namespace offloadd {

void MergeJob(const v1::Job& part, v1::Job& whole);

// Both are of the same request and the same step.
void MergeInspection(const v1::InspectJobResponse& part, v1::InspectJobResponse& whole);

}  // namespace offloadd

#endif  // PROTO_MERGE_H_
