# One optimizer as its trainer sees it: stepping, resuming, saving and loading.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/capi:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "job",
    srcs = [
        "job.cc",
        "job_checkpoint.cc",
        "job_resume.cc",
        "job_step.cc",
        "match.cc",
        "saving.cc",
        "state_access.cc",
        "survey.cc",
    ],
    hdrs = [
        "job.h",
        "match.h",
        "saving.h",
        "state_access.h",
        "survey.h",
        "write_batch.h",
    ],
    deps = [
        "//client/pipeline",
        "//storage/checkpoint",
    ],
)
