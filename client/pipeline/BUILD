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
        "gradient_sender.cc",
        "weight_receiver.cc",
        "weight_scanner.cc",
    ],
    hdrs = [
        "arrival_check.h",
        "gradient_sender.h",
        "weight_receiver.h",
        "weight_scanner.h",
    ],
    deps = ["//client/consensus"],
)
