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
        "extent.cc",
        "history.cc",
        "leases.cc",
        "reader.cc",
        "registry.cc",
        "shard.cc",
        "shard_figures.cc",
        "shard_load.cc",
        "shard_state.cc",
        "shard_step.cc",
        "sweep.cc",
        "tenancy.cc",
    ],
    hdrs = [
        "array.h",
        "extent.h",
        "history.h",
        "journal.h",
        "layout.h",
        "leases.h",
        "reader.h",
        "records.h",
        "registry.h",
        "shard.h",
        "sweep.h",
        "tenancy.h",
    ],
    deps = [
        "//kernels:move",
        "//kernels:simd",
        "//kernels:value_counts",
        "//proto:offloadd",
        "//server/runtime",
    ],
)
