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
        "bucket_sender.cc",
        "collective_receiver.cc",
        "collective_sender.cc",
        "delivery_queue.cc",
        "gradient_sender.cc",
        "local_receiver.cc",
        "local_sender.cc",
        "pipeline.cc",
        "staging.cc",
        "weight_receiver.cc",
        "weight_scanner.cc",
    ],
    hdrs = [
        "arrival_check.h",
        "bucket_sender.h",
        "delivery_queue.h",
        "gradient_sender.h",
        "pipeline.h",
        "staging.h",
        "weight_receiver.h",
        "weight_scanner.h",
    ],
    deps = ["//client/consensus"],
)
