package(default_visibility = [
    "//server:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "store",
    srcs = [
        "ram_store.cc",
        "region.cc",
    ],
    hdrs = [
        "region.h",
        "store.h",
    ],
    deps = ["//proto:base"],
)
