# How ranks agree on what to do next, and on whether a step is taken.

load("//bazel:rules.bzl", "cc_unit", "proto_cc_library")

package(default_visibility = [
    "//client/job:__pkg__",
    "//client/pipeline:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "consensus",
    srcs = [
        "distribution.cc",
        "rank_exchange.cc",
        "vote.cc",
    ],
    hdrs = [
        "distribution.h",
        "rank_exchange.h",
        "vote.h",
    ],
    deps = [
        ":messages",
        "//client/runtime",
    ],
)

proto_cc_library(
    name = "messages",
    src = "messages.proto",
    has_service = False,
)

cc_library(
    name = "test_ranks",
    testonly = True,
    hdrs = ["test_ranks.h"],
    deps = [
        ":consensus",
        "@sys//:gtest",
    ],
)

cc_unit(
    name = "consensus_test",
    srcs = [
        "rank_exchange_test.cc",
        "vote_test.cc",
    ],
    kind = "cc_test",
    deps = [
        ":test_ranks",
        "@sys//:gtest_main",
    ],
)
