// Prints the daemon's answers, for people or as JSON.
#ifndef CLIENT_CTL_REPORT_H_
#define CLIENT_CTL_REPORT_H_

#include "client/ctl/export.h"
#include "proto/offloadd.pb.h"

namespace offloadd {

void Print(const v1::GetStatusResponse& status);
void Print(const v1::ListJobsResponse& list);
void Print(const v1::InspectJobResponse& job);
void Print(const v1::DropJobResponse& dropped);
void Print(const Exported& exported);

// With the .proto file's field names, every scalar field present, and null for what is not finite.
void PrintJson(const google::protobuf::Message& message);
void PrintJson(const Exported& exported);

}  // namespace offloadd

#endif  // CLIENT_CTL_REPORT_H_
