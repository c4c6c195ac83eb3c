# Collectives between ranks, through NCCL or the caller's callbacks.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/runtime:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "collective",
    srcs = [
        "callbacks.cc",
        "nccl.cc",
    ],
    hdrs = ["collective.h"],
    deps = [
        "//client/device",
        "//client/include",
        "//client/transport:wait_limit",
    ],
)
