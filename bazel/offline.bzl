"""Stand-ins for the repositories that Bazel would download.

Bazel has the C++ rules built in, but its own BUILD files load them through external repositories.
These forward to the built-in rules, so a build needs no network.
"""

def _shim_impl(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)
        ctx.file(path.rpartition("/")[0] + "/BUILD")

_shim = repository_rule(_shim_impl, attrs = {"files": attr.string_dict()})

def _forward(*rules):
    return "".join(["%s = native.%s\n" % (r, r) for r in rules])

# buildifier: disable=unnamed-macro
def offline_builtin_repos():
    """Declares the stand-ins."""
    _shim(name = "rules_cc", files = {
        "cc/defs.bzl": _forward("cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"),
    })
    _shim(name = "rules_python", files = {
        "python/defs.bzl": _forward("py_binary", "py_library", "py_test", "py_runtime"),
    })
    _shim(name = "bazel_skylib", files = {"./bzl_library.bzl": "def bzl_library(**kwargs): pass\n"})
    _shim(name = "rules_license", files = {"rules/license.bzl": "def license(**kwargs): pass\n"})
    _shim(name = "remote_coverage_tools", files = {
        "./BUILD.bazel": "[filegroup(name = n, visibility = ['//visibility:public'])" +
                         " for n in ('coverage_report_generator', 'lcov_merger')]\n",
    })
    if not native.bazel_version.startswith("7."):  # Debian's Bazel 4
        _shim(name = "rules_java", files = {"java/defs.bzl": _forward(
            "java_binary",
            "java_import",
            "java_library",
            "java_runtime",
            "java_test",
            "java_toolchain",
        )})
