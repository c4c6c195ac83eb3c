# One rank's part of a job: its state, its steps and who may use it.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//server:__pkg__",
    "//server/inspect:__pkg__",
    "//server/rpc:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "shard",
    srcs = [
        "array.cc",
        "attachment.cc",
        "block_loop.cc",
        "extent.cc",
        "leases.cc",
        "open_load.cc",
        "reader.cc",
        "registry.cc",
        "shard.cc",
        "state_access.cc",
        "step_history.cc",
        "step_statistics.cc",
        "updater.cc",
    ],
    hdrs = [
        "array.h",
        "attachment.h",
        "block_loop.h",
        "extent.h",
        "kept_message.h",
        "layout.h",
        "leases.h",
        "reader.h",
        "records.h",
        "registry.h",
        "shard.h",
        "step_history.h",
    ],
    deps = [
        "//kernels:move",
        "//kernels:simd",
        "//kernels:value_counts",
        "//proto:offloadd",
        "//server/runtime",
    ],
)
