# The connection to a daemon, over shared memory or gRPC.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/collective:__pkg__",
    "//client/ctl:__pkg__",
    "//client/job:__pkg__",
    "//client/runtime:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "wait_limit",
    hdrs = ["wait_limit.h"],
    deps = ["//base"],
)

cc_unit(
    name = "channel",
    srcs = [
        "address.cc",
        "channel.cc",
        "start_daemon.cc",
    ],
    hdrs = [
        "address.h",
        "channel.h",
    ],
    deps = [
        "//proto:limits",
        "@sys//:grpc",
    ],
)

cc_unit(
    name = "session",
    srcs = [
        "connection.h",
        "grpc_connection.cc",
        "reconnecting_session.cc",
        "shard_reader.cc",
        "socket_connection.cc",
    ],
    hdrs = [
        "reconnecting_session.h",
        "shard_reader.h",
    ],
    deps = [
        ":channel",
        ":wait_limit",
        "//base:socket",
        "//proto:checks",
        "//proto:session_grpc",
    ],
)

cc_unit(
    name = "transport",
    srcs = [
        "local_transport.cc",
        "remote_transport.cc",
        "transport.cc",
    ],
    hdrs = ["transport.h"],
    deps = [
        ":session",
        "//client/device",
    ],
)
