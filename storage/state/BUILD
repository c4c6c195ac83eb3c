# The stores that hold a shard's state, in RAM or on NVMe.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/ctl:__pkg__",
    "//server:__subpackages__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "state",
    srcs = [
        "disk.cc",
        "disk_store.cc",
        "region.cc",
        "store.cc",
    ],
    hdrs = [
        "disk.h",
        "disk_store.h",
        "region.h",
        "store.h",
    ],
    deps = [
        "//kernels:update_rules",
        "//storage/io",
    ],
)
