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
        "background_worker.cc",
        "job_context.cc",
        "plan.cc",
        "trace.cc",
    ],
    hdrs = [
        "background_worker.h",
        "job_context.h",
        "plan.h",
        "trace.h",
    ],
    deps = [
        "//client/collective",
        "//client/transport",
        "//storage/io:files",
    ],
)

cc_test(
    name = "runtime_test",
    srcs = ["background_worker_test.cc"],
    deps = [
        ":runtime",
        "@sys//:gtest_main",
    ],
)
