load("//bazel:rules.bzl", "cc_unit", "proto_cc_library")

package(default_visibility = [
    "//client:__subpackages__",
    "//server:__pkg__",
    "//storage:__pkg__",
    "//tests:__subpackages__",
])

proto_cc_library(
    name = "offloadd",
    src = "offloadd.proto",
)

proto_cc_library(
    name = "health",
    src = "health.proto",
)

proto_cc_library(
    name = "session",
    src = "session.proto",
)

cc_unit(
    name = "base",
    srcs = [
        "host.cc",
        "numa.cc",
        "text.cc",
    ],
    hdrs = [
        "clock.h",
        "endpoint.h",
        "handles.h",
        "host.h",
        "limits.h",
        "linger.h",
        "log.h",
        "numa.h",
        "status.h",
        "text.h",
    ],
    deps = ["@sys//:absl"],
)

cc_library(
    name = "socket",
    srcs = ["socket.cc"],
    hdrs = ["socket.h"],
    deps = [
        ":base",
        "@sys//:protobuf",
    ],
)

cc_library(
    name = "checks",
    srcs = ["checks.cc"],
    hdrs = ["checks.h"],
    deps = [
        ":base",
        ":session",
    ],
)

cc_test(
    name = "text_test",
    srcs = ["text_test.cc"],
    deps = [
        ":base",
        "@sys//:gtest_main",
    ],
)

cc_library(
    name = "merge",
    srcs = ["merge.cc"],
    hdrs = ["merge.h"],
    deps = [":offloadd"],
)
