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

cc_library(
    name = "fixed_threads",
    srcs = ["fixed_threads.cc"],
    hdrs = ["fixed_threads.h"],
    deps = [":base"],
)

cc_library(
    name = "flags",
    srcs = ["flags.cc"],
    hdrs = ["flags.h"],
    # It runs once, and compiles in half the time.
    copts = ["-Og"],
    deps = [":base"],
)

cc_unit(
    name = "base_test",
    srcs = [
        "fixed_threads_test.cc",
        "flags_test.cc",
        "text_test.cc",
    ],
    kind = "cc_test",
    deps = [
        ":base",
        ":fixed_threads",
        ":flags",
        "@sys//:gtest_main",
    ],
)
