# The checkpoint format, with its one reader and its one writer.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client:__subpackages__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "checkpoint",
    srcs = [
        "checked_file.cc",
        "manifest.cc",
        "reader.cc",
        "records.cc",
        "safetensors.cc",
        "writer.cc",
    ],
    hdrs = [
        "checked_file.h",
        "json.h",
        "manifest.h",
        "reader.h",
        "records.h",
        "safetensors.h",
        "writer.h",
    ],
    deps = [
        "//kernels:state_codec",
        "//proto:checks",
        "//storage/io:files",
        "@sys//:json",
    ],
)
