# The public headers.

package(default_visibility = [
    "//client:__subpackages__",
    "//examples:__pkg__",
    "//tests:__subpackages__",
])

exports_files([
    "offload.h",
    "offload_cpp.h",
])

cc_library(
    name = "include",
    hdrs = [
        "offload.h",
        "offload_cpp.h",
    ],
    strip_include_prefix = ".",
    tags = ["generated"],  # Bazel links to the headers from a folder of its own.
)
