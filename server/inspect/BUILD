# Answers about jobs and tensors, for the public service and for metrics.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//server:__pkg__",
    "//server/rpc:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "inspect",
    srcs = [
        "inspection.cc",
        "job_snapshot.cc",
        "metrics.cc",
        "state_slice.cc",
        "tensor_inspection.cc",
    ],
    hdrs = [
        "inspection.h",
        "job_snapshot.h",
        "metrics.h",
        "state_slice.h",
        "tensor_inspection.h",
    ],
    deps = [
        "//proto:merge",
        "//server/shard",
        "@sys//:prometheus",
    ],
)
