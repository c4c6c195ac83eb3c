# What all parts of a job share: the plan of buckets, streams, buffers and bounded waits.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/consensus:__pkg__",
    "//client/job:__pkg__",
    "//client/pipeline:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "runtime",
    srcs = [
        "plan.cc",
        "rig.cc",
        "trace.cc",
    ],
    hdrs = [
        "courier.h",
        "plan.h",
        "rig.h",
        "trace.h",
    ],
    deps = [
        "//client/collective",
        "//client/transport",
        "//storage/io:files",
    ],
)
