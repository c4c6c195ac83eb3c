# What any program needs: status, time, descriptors, sockets, text and facts about the host.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client:__subpackages__",
    "//proto:__subpackages__",
    "//server:__subpackages__",
    "//storage:__subpackages__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "base",
    srcs = [
        "host.cc",
        "numa.cc",
        "text.cc",
    ],
    hdrs = [
        "adaptive_wait.h",
        "clock.h",
        "endpoint.h",
        "handles.h",
        "host.h",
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

cc_test(
    name = "base_test",
    srcs = ["text_test.cc"],
    deps = [
        ":base",
        "@sys//:gtest_main",
    ],
)
