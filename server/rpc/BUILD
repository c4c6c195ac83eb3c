# The sockets and gRPC services, which turn clients' requests into calls on shards.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//server:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "session",
    srcs = [
        "parse_cost.cc",
        "parse_cost.h",
        "session.cc",
        "trainer_requests.cc",
        "trainer_requests.h",
    ],
    hdrs = ["session.h"],
    deps = ["//server/shard"],
)

cc_unit(
    name = "rpc",
    srcs = [
        "grpc_server.cc",
        "public_service.cc",
        "socket_server.cc",
        "tcp_listeners.cc",
    ],
    hdrs = [
        "acceptor.h",
        "grpc_server.h",
        "public_service.h",
        "socket_server.h",
        "tcp_listeners.h",
    ],
    deps = [
        ":session",
        "//base:fixed_threads",
        "//proto:health_grpc",
        "//proto:offloadd_grpc",
        "//server/inspect",
        "@sys//:grpc_reflection",
    ],
)

cc_library(
    name = "test_requests",
    hdrs = ["test_requests.h"],
    deps = ["//proto:session"],
)

cc_test(
    name = "session_test",
    srcs = ["session_test.cc"],
    deps = [
        ":session",
        ":test_requests",
        "@sys//:gtest_main",
    ],
)
