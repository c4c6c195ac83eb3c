# How ranks agree on what to do next, and on whether a step is taken.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/job:__pkg__",
    "//client/pipeline:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "consensus",
    srcs = [
        "rank_exchange.cc",
        "vote.cc",
    ],
    hdrs = [
        "rank_exchange.h",
        "vote.h",
    ],
    deps = ["//client/runtime"],
)
