workspace(name = "offloadd")

load("//bazel:offline.bzl", "offline_builtin_repos")
load("//bazel:system.bzl", "cuda_repo", "pkg_config_repo")

offline_builtin_repos()

pkg_config_repo(
    name = "sys",
    libs = {
        "gtest": ["gmock"],
        "gtest_main": [
            "gtest_main",
            "gmock",
        ],
        "hwy": ["libhwy"],
        "json": ["nlohmann_json"],
        "prometheus": [
            "-lprometheus-cpp-pull",
            "-lprometheus-cpp-core",
        ],
        "tbb": ["tbb"],
    },
    static_libs = {
        "absl": [
            "absl_statusor",
            "absl_strings",
            "absl_flags_parse",
            "absl_synchronization",
        ],
        "grpc": [
            "grpc++",
            "protobuf",
        ],
        "grpc_reflection": [
            "-lgrpc++_reflection",
            "grpc++",
            "protobuf",
        ],
        "protobuf": ["protobuf"],
        "uring": ["liburing"],
    },
    tools = [
        "grpc_cpp_plugin",
        "protoc",
    ],
)

cuda_repo(name = "cuda")
