#ifndef SERVER_RPC_PARSE_COST_H_
#define SERVER_RPC_PARSE_COST_H_

#include <google/protobuf/descriptor.h>

#include <cstdint>
#include <string_view>

namespace offloadd {

// A bound on the memory that parsing adds to the bytes themselves: an empty message of two bytes
// becomes an object of over a hundred, and a packed number of one byte takes eight. It takes any
// bytes, and allocates nothing.
int64_t GrowthInParsing(std::string_view bytes, const google::protobuf::Descriptor& type);

}  // namespace offloadd

#endif  // SERVER_RPC_PARSE_COST_H_
