load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//server:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "files",
    srcs = [
        "checksum.cc",
        "checksum_avx2.cc",
        "files.cc",
    ],
    hdrs = [
        "checksum.h",
        "files.h",
    ],
    deps = ["//proto:base"],
)

cc_unit(
    name = "store",
    srcs = [
        "disk.cc",
        "disk_store.cc",
        "disk_store.h",
        "io.cc",
        "region.cc",
        "store.cc",
    ],
    hdrs = [
        "disk.h",
        "io.h",
        "region.h",
        "store.h",
    ],
    visibility = [
        "//client/ctl:__pkg__",
        "//server:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":files",
        "@sys//:uring",
    ],
)

cc_unit(
    name = "checkpoint",
    srcs = [
        "checked_file.cc",
        "checkpoint_reader.cc",
        "checkpoint_records.cc",
        "checkpoint_writer.cc",
        "json.h",
        "manifest.cc",
        "safetensors.cc",
    ],
    hdrs = [
        "checked_file.h",
        "checkpoint_reader.h",
        "checkpoint_records.h",
        "checkpoint_writer.h",
        "manifest.h",
        "safetensors.h",
    ],
    visibility = [
        "//client:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":files",
        "//proto:checks",
        "@sys//:json",
    ],
)
