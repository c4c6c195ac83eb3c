// For tests that write requests in protobuf's text format.
#ifndef SERVER_RPC_TEST_REQUESTS_H_
#define SERVER_RPC_TEST_REQUESTS_H_

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "proto/session.pb.h"

namespace offloadd {

inline wire::Request Parse(const std::string& text) {
  wire::Request request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

}  // namespace offloadd

#endif  // SERVER_RPC_TEST_REQUESTS_H_
