"""Libraries and tools installed on the machine."""

# These belong to glibc and stay shared.
_SHARED = ["-lc", "-lm", "-ldl", "-lrt", "-lpthread"]

def _link_flags(ctx, names):
    # A library that has no pkg-config file is given as a flag.
    given = [name for name in names if name.startswith("-l")]
    modules = [name for name in names if name not in given]
    if not modules:
        return given
    result = ctx.execute([ctx.which("pkgconf") or "pkg-config", "--libs"] + modules)
    if result.return_code:
        fail("pkg-config %s: %s\nRun ./run build to install it." % (modules, result.stderr))
    flags = result.stdout.strip().split(" ")
    return given + [f for f in flags if f == "-pthread" or f[:2] in ("-l", "-L") and f != "-latomic"]

def _static(ctx, libdir, flag):
    if not flag.startswith("-l") or flag in _SHARED:
        return flag

    # The distribution's archives of these three are not position independent: see picdeps.mk.
    pic = ctx.os.environ.get("OFFLOADD_PIC_DEPS")
    if pic and (flag.startswith("-labsl_") or flag in ("-lprotobuf", "-lre2")):
        return pic
    archive = "lib%s.a" % flag[2:]
    return "-l:" + archive if ctx.path("%s/%s" % (libdir, archive)).exists else flag

def _pkg_config_impl(ctx):
    lines = ['package(default_visibility = ["//visibility:public"])']
    rule = "cc_library(name = %r, linkopts = %r)"
    for name, modules in ctx.attr.libs.items():
        lines.append(rule % (name, _link_flags(ctx, modules)))
    libdir = "/usr/lib/%s-linux-gnu" % ctx.execute(["uname", "-m"]).stdout.strip()
    for name, modules in ctx.attr.static_libs.items():
        archives = {_static(ctx, libdir, f): None for f in _link_flags(ctx, modules)}.keys()
        lines.append(rule % (name, ["-Wl,--start-group"] + archives + ["-Wl,--end-group"]))
    for tool in ctx.attr.tools:
        # The generators must match the system's libraries, whatever conda has put first on PATH.
        ctx.symlink("/usr/bin/" + tool, tool)
    lines.append("exports_files(%r)" % ctx.attr.tools)
    ctx.file("BUILD", "\n".join(lines))

pkg_config_repo = repository_rule(
    _pkg_config_impl,
    attrs = {
        "libs": attr.string_list_dict(),
        "static_libs": attr.string_list_dict(),
        "tools": attr.string_list(),
    },
    environ = ["PKG_CONFIG_PATH", "OFFLOADD_PIC_DEPS"],
    configure = True,
)

_CUDA_BUILD = """
package(default_visibility = ["//visibility:public"])
constraint_setting(name = "toolkit")
constraint_value(name = "missing", constraint_setting = ":toolkit")  # No platform has it.
cc_library(
    name = "headers",
    hdrs = glob(["include/*.h", "include/*.hpp", "include/crt/*", "include/nv/**", "nccl/*.h"], allow_empty = True),
    includes = ["include", "nccl"],
)
cc_library(
    name = "cudart",
    srcs = glob(["*.a"], allow_empty = True),
    linkopts = ["-ldl", "-lrt", "-pthread"],
    linkstatic = True,
    deps = [":headers"],
)
filegroup(name = "nccl_files", srcs = glob(["nccl/*.h"], allow_empty = True))
cc_library(name = "nccl", linkopts = {nccl_flags})
"""

def _first(ctx, paths):
    return ([path for path in paths if ctx.path(path).exists] + [None])[0]

def _cuda_impl(ctx):
    home = ctx.os.environ.get("OFFLOADD_CUDA_HOME", ctx.os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = home + "/bin/nvcc"
    found = home != "" and ctx.path(nvcc).exists
    architectures, version = [], 0
    if found:
        # conda's toolkit has only the first.
        target = _first(ctx, ["%s/targets/%s-linux" % (home, cpu) for cpu in ("x86_64", "sbsa")] + [home])
        ctx.symlink(target + "/include", "include")
        runtimes = [target + lib + "/libcudart_static.a" for lib in ("/lib64", "/lib")]
        ctx.symlink(_first(ctx, runtimes) or fail("there is no " + runtimes[0]), "libcudart_static.a")
        known = ctx.execute([nvcc, "--list-gpu-arch"]).stdout.splitlines()
        architectures = [a for a in (70, 75, 80, 90, 100, 120) if "compute_%d" % a in known]
        major, minor = ctx.execute([nvcc, "--version"]).stdout.split("release ")[1].split(",")[0].split(".")
        version = 1000 * int(major) + 10 * int(minor)
    nccl_home = ctx.os.environ.get("NCCL_HOME", home)
    header = _first(ctx, [nccl_home + "/include/nccl.h", "/usr/include/nccl.h"]) if found else None
    if header:
        ctx.symlink(header, "nccl/nccl.h")
    ctx.file("defs.bzl", "\n".join([
        "NVCC = %r" % nvcc,
        "ARCHITECTURES = %r" % architectures,
        "CUDA_VERSION = %d" % version,
        "HAVE_CUDA = %r" % found,
        "REQUIRES_CUDA = %r" % ([] if found else ["@cuda//:missing"]),
        "REQUIRES_NCCL = %r" % ([] if header else ["@cuda//:missing"]),
    ]))
    folders = [nccl_home + "/lib64", nccl_home + "/lib"]
    flags = [flag + folder for folder in folders for flag in ("-L", "-Wl,-rpath,")]
    ctx.file("BUILD", _CUDA_BUILD.format(nccl_flags = repr(flags + ["-l:libnccl.so.2"])))

cuda_repo = repository_rule(
    _cuda_impl,
    environ = ["CUDA_HOME", "NCCL_HOME", "OFFLOADD_CUDA_HOME"],
    configure = True,
)
