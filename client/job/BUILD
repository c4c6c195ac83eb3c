# One optimizer as its trainer sees it: stepping, resuming, saving and loading.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/capi:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "job",
    srcs = [
        "background_save.cc",
        "job.cc",
        "live_state.cc",
        "loader.cc",
        "resumer.cc",
        "state_access.cc",
        "stepper.cc",
        "tensor_pairing.cc",
    ],
    hdrs = [
        "background_save.h",
        "job.h",
        "live_state.h",
        "state_access.h",
        "tensor_pairing.h",
        "write_batch.h",
    ],
    deps = [
        "//client/pipeline",
        "//storage/checkpoint",
    ],
)
