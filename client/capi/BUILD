# The C functions of liboffload, which check their arguments and call a job.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client:__pkg__",
    "//client/ctl:__pkg__",
    "//tests:__subpackages__",
])

exports_files(["offload.lds"])

# It lacks only a CUDA device.
cc_unit(
    name = "capi",
    srcs = [
        "binding_api.cc",
        "c_api.cc",
        "c_structs.cc",
        "checked_files_api.cc",
        "job_handle.cc",
    ],
    hdrs = [
        "binding_api.h",
        "c_structs.h",
        "job_handle.h",
    ],
    deps = ["//client/job"],
    alwayslink = True,
)
