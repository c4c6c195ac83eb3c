# Reading and writing files, now or through io_uring, and checksums of their bytes.

package(default_visibility = [
    "//client/consensus:__pkg__",
    "//client/ctl:__pkg__",
    "//client/runtime:__pkg__",
    "//server:__subpackages__",
    "//storage:__subpackages__",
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
    deps = ["//base"],
)

cc_library(
    name = "io",
    srcs = ["io.cc"],
    hdrs = ["io.h"],
    deps = [
        ":files",
        "//base:fixed_threads",
        "@sys//:uring",
    ],
)
