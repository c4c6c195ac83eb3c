"""C++ trainers against the installed library, and the files that come with it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from daemons import ROOT, free_port, output_of
from manual import blocks

CLEAN = {"PATH": "/usr/bin:/bin"}


@pytest.fixture
def project(open_folder, request):
    folder = open_folder / request.node.name
    folder.mkdir()
    shutil.copy(ROOT / "examples/train_cpu.cc", folder / "trainer.cc")
    return folder


def assert_learns(printed):
    losses = re.findall(r"loss ([\d.]+)", printed)
    assert float(losses[-1]) < 1e-4 < 1 < float(losses[0])


def test_cmake(sdk, project):
    (project / "CMakeLists.txt").write_text(blocks("c-api", "cmake")[0])
    output_of("cmake", "-B", "out", f"-DCMAKE_PREFIX_PATH={sdk}", cwd=project, env=CLEAN)
    output_of("cmake", "--build", "out", cwd=project, env=CLEAN)
    assert_learns(output_of(project / "out/trainer", env=CLEAN, user="nobody"))


def test_pkg_config(sdk, project):
    env = {**CLEAN, "PKG_CONFIG_PATH": f"{sdk}/lib/pkgconfig"}
    output_of("sh", "-c", blocks("c-api", "sh")[0], cwd=project, env=env)
    assert_learns(output_of(project / "trainer", env=CLEAN))


def test_the_manuals_loop_compiles(sdk, project):
    (project / "loop.cc").write_text(f"""#include "offload_cpp.h"
        void Forward(int), Backward(int, void*);
        void Train(std::vector<offload_tensor> tensors, offload_collective ranks, int n,
                   void* grad, void* stream) {{ {blocks("c-api", "cpp")[0]} }}""")
    output_of("g++", "-std=c++20", "-fsyntax-only", f"-I{sdk}/include", project / "loop.cc")


def test_bazel(sdk, project):
    workspace, build = blocks("c-api", "starlark")
    # The stand-ins only let Bazel itself work without a network.
    shutil.copy(ROOT / "bazel/offline.bzl", project)
    offline = 'load("//:offline.bzl", "offline_builtin_repos")\noffline_builtin_repos()\n'
    (project / "WORKSPACE").write_text(offline + workspace.replace("/opt/offloadd", str(sdk)))
    (project / "BUILD").write_text(build)
    script = f"""source bazel/setup.sh; need_bazel; cd {project}
        "${{BAZEL[@]}}" --batch --output_base={project}.out run "${{BAZEL_FLAGS[@]}}" trainer"""
    assert_learns(output_of("bash", "-ec", script, cwd=ROOT))


def test_all_has_one_version_and_the_licences(sdk):
    version = output_of(sdk / "bin/offloadd", "--version", env=CLEAN).split()[1]
    env = {**CLEAN, "PKG_CONFIG_PATH": f"{sdk}/lib/pkgconfig"}
    assert output_of("pkg-config", "--modversion", "offload", env=env).strip() == version
    assert len(list((ROOT / "build/dist").glob(f"offloadd[-_]{version}[-_]*"))) == 3
    licences = (sdk / "share/doc/offloadd/THIRD_PARTY_LICENSES").read_text()
    assert all(name in licences for name in ("grpc", "civetweb", "Intel", "OpenSSL", "Yann Collet"))
    for line in output_of("ldd", sdk / "bin/offloadd", env=CLEAN).splitlines():
        assert str(sdk) in line or re.search(r"vdso|ld-linux|lib(c|m|z|stdc\+\+|gcc_s)\.so", line)


def test_man_pages_and_completion(sdk):
    env = {**CLEAN, "PATH": f"{sdk}/bin:/usr/bin", "MANPATH": f"{sdk}/share/man"}
    assert "--memory-limit" in output_of("man", "offloadd", env=env)
    assert "OFFLOADD_TLS_CA" in output_of("man", "offloadctl", env=env)

    def completed(*words):
        script = f"""source {sdk}/share/bash-completion/completions/offloadctl
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _offloadd_complete "$1" "${{@: -1}}" "${{@: -2:1}}"; echo "${{COMPREPLY[*]}}" """
        return output_of("bash", "-c", script, "-", *words, env=env).split()

    assert completed("offloadctl", "d") == ["drop", "doctor"]
    assert completed("offloadctl", "plan", "7B", "--s") == ["--sharded", "--storage"]
    assert completed("offloadd", "--tls") == ["--tls-cert", "--tls-key"]


def test_the_cluster_examples_as_far_as_they_go_without_one(sdk, tmp_path):
    import kubernetes_validate
    import yaml

    examples = ROOT / "deploy/examples"
    scripts = [examples / "slurm.sbatch", *(ROOT / "deploy/debian").glob("p*")]
    output_of("shellcheck", *scripts)
    daemons = yaml.safe_load((examples / "daemonset.yaml").read_text())
    kubernetes_validate.validate(daemons, kubernetes_validate.latest_version(), strict=True)
    in_docker = json.loads(re.search(r"^CMD (.*)", (examples / "Dockerfile").read_text(), re.M)[1])
    for flags in (daemons["spec"]["template"]["spec"]["containers"][0]["args"], in_docker):
        output_of(sdk / "bin/offloadd", *flags, "--check")
    # A SIMULATION of Slurm, with one node.
    for name, text in {"srun": 'shift; exec "$@"', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text("#!/bin/sh\n" + text)
        (tmp_path / name).chmod(0o755)
    counts = {"JOB_NUM_NODES": "1", "GPUS_PER_NODE": "2", "CPUS_PER_TASK": "2", "JOB_ID": "1"}
    env = os.environ | {f"SLURM_{k}": v for k, v in {**counts, "JOB_NODELIST": "n"}.items()}
    env |= {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:/usr/bin",
        "MASTER_PORT": free_port(),
    }
    script = [ROOT / "examples/resume.py"]
    assert "step 50" in output_of("bash", scripts[0], *script, env=env, cwd=tmp_path)
