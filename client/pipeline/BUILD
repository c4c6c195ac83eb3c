# A gradient's way to the daemon, and the new weights' way back.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/job:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "pipeline",
    srcs = [
        "arrival_check.cc",
        "inbound.cc",
        "outbound.cc",
        "weight_watch.cc",
    ],
    hdrs = [
        "arrival_check.h",
        "inbound.h",
        "outbound.h",
        "weight_watch.h",
    ],
    deps = ["//client/consensus"],
)
