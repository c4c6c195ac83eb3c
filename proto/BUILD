# The messages between daemon and clients, their limits, and the checks that both ends make.

load("//bazel:rules.bzl", "cc_unit", "proto_cc_library")

package(default_visibility = [
    "//client:__subpackages__",
    "//server:__subpackages__",
    "//storage:__subpackages__",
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

cc_library(
    name = "limits",
    hdrs = ["limits.h"],
    deps = ["//base:socket"],
)

cc_unit(
    name = "checks",
    srcs = [
        "checks.cc",
        "selection.cc",
    ],
    hdrs = [
        "checks.h",
        "selection.h",
    ],
    deps = [
        ":limits",
        ":session",
        "//kernels:scramble",
        "//kernels:update_rules",
    ],
)

cc_unit(
    name = "merge",
    srcs = [
        "merge.cc",
        "plane_figures.cc",
    ],
    hdrs = [
        "merge.h",
        "plane_figures.h",
    ],
    deps = [":offloadd"],
)

cc_test(
    name = "selection_test",
    srcs = ["selection_test.cc"],
    deps = [
        ":checks",
        "@sys//:gtest_main",
    ],
)
