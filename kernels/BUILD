# Functions over arrays, and the table that says which arrays each update rule has.

load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = [
    "//client:__subpackages__",
    "//server:__subpackages__",
    "//tests:__subpackages__",
])

exports_files(["move_cuda.cu"])

cc_library(
    name = "dtype",
    hdrs = ["dtype.h"],
)

cc_library(
    name = "scramble",
    hdrs = ["scramble.h"],
    visibility = ["//proto:__pkg__"],
)

cc_library(
    name = "update_rules",
    hdrs = [
        "state_format.h",
        "state_schema.h",
        "update_rules.h",
    ],
    visibility = [
        "//client:__subpackages__",
        "//proto:__pkg__",
        "//server:__subpackages__",
        "//storage:__subpackages__",
        "//tests:__subpackages__",
    ],
)

cc_library(
    name = "state_codec",
    srcs = ["state_codec.cc"],
    hdrs = ["state_codec.h"],
    copts = ["-O3"],
    visibility = [
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//storage:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":dtype",
        ":update_rules",
    ],
)

cc_library(
    name = "simd",
    srcs = [
        "gradient.cc",
        "update.cc",
    ],
    hdrs = [
        "flush_subnormals.h",
        "gradient.h",
        "undo.h",
        "update.h",
    ],
    # GCC then interleaves the vectors of a group, and keeps constants in memory rather than building
    # them anew in each turn of a loop.
    copts = [
        "-fschedule-insns",
        "-fsched-pressure",
    ] + select({
        "@bazel_tools//src/conditions:linux_x86_64": ["-mtune-ctrl=^inter_unit_moves_to_vec"],
        "//conditions:default": [],
    }),
    # Each target costs compile time, and servers without AVX2 are rare enough for scalar code.
    # On Arm, NEON is as wide as most SVE.
    defines = ["HWY_DISABLED_TARGETS=\\(HWY_SSSE3\\|HWY_SSE4\\|HWY_SVE\\|HWY_SVE2\\|HWY_SVE_256\\|HWY_SVE2_128\\)"],
    textual_hdrs = glob(["rules/*-inl.h"]) + [
        "forecast_loop-inl.h",
        "formats-inl.h",
        "rule_step-inl.h",
        "simd-inl.h",
        "tiled_state-inl.h",
        "update_loop-inl.h",
    ],
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":dtype",
        ":scramble",
        ":update_rules",
        "@sys//:hwy",
    ],
)

cc_library(
    name = "move",
    srcs = ["move.cc"],
    hdrs = ["move.h"],
    copts = ["-O3"],
    deps = [":dtype"],
)

cc_library(
    name = "value_counts",
    srcs = ["value_counts.cc"],
    hdrs = ["value_counts.h"],
    copts = ["-O3"],
    deps = [":dtype"],
)

cuda_library(
    name = "move_cuda",
    src = "move_cuda.cu",
    hdrs = [
        "dtype.h",
        "move.h",
        "move_cuda.h",
    ],
)

cc_library(
    name = "move_cuda_header",
    hdrs = ["move_cuda.h"],
    deps = [
        ":move",
        "@cuda//:headers",
    ],
)

cc_test(
    name = "kernels_test",
    srcs = [
        "forecast_test.cc",
        "formats_test.cc",
        "gradient_test.cc",
        "move_test.cc",
        "other_planes_test.cc",
        "test_arrays.h",
        "test_state.h",
        "update_test.cc",
    ],
    deps = [
        ":move",
        ":simd",
        ":state_codec",
        "@sys//:gtest_main",
    ],
)
