// For tests that write requests in protobuf's text format.
#ifndef SERVER_RPC_TEST_REQUESTS_H_
#define SERVER_RPC_TEST_REQUESTS_H_

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "proto/session.pb.h"

namespace offloadd {

// Two tensors, the second of which spans two blocks, and a first step for them.
inline constexpr char kAdd[] = R"(add {
  tensors { name: "a" shape: 1 dtype: 1 slot_dtype: 1 }
  tensors { name: "b" shape: 140000 dtype: 2 slot_dtype: 2 }
  segments { tensor: 0 count: 1 }
  segments { tensor: 1 count: 140000 slot_offset: 64 }
  exchange_bytes: 280064 })";
inline constexpr char kPrepare[] =
    "prepare { sequence: 1 loss_scale: 1 groups { lr: 0.5 beta1: 0.5 } }";

inline wire::Request Parse(const std::string& text) {
  wire::Request request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

}  // namespace offloadd

#endif  // SERVER_RPC_TEST_REQUESTS_H_
