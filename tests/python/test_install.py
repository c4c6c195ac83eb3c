"""What a user gets from the checkout: the installed package and the C++ example."""

import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import torch
from daemons import ROOT, output_of, wait_until
from manual import blocks


@pytest.mark.timeout(900)
def test_pip_install_gives_the_package_and_both_commands():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        venv = Path(folder) / "venv"
        env = {**os.environ, "TMPDIR": folder, "OFFLOADD_ADDRESS": "", "PYTHONPATH": ""}
        output_of(sys.executable, "-m", "venv", venv)
        # Borrows torch, which is gigabytes.
        homes = {sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])}
        next(venv.glob("lib/*/site-packages")).joinpath("torch.pth").write_text("\n".join(homes))
        output_of(venv / "bin/pip", "install", ROOT, env={**os.environ, "PYTHONPATH": ""})
        for command in ("offloadd", "offloadctl"):
            assert output_of(venv / "bin" / command, "--version", cwd="/", env=env).startswith(
                command
            )
        example = blocks("README")[0]
        check = "print(offloadd.__file__, optimizer.last_step.number)"
        printed = output_of(venv / "bin/python", "-c", example + check, cwd="/", env=env)
        assert re.search(f"{venv}.* 100$", printed)
        wait_until(lambda: not list(Path(folder).glob("offloadd-*/*")))


def test_the_cpp_example_learns():
    losses = re.findall(
        r"loss ([\d.]+)", output_of(ROOT / "run", "bazel", "run", "//examples:train_cpu")
    )
    assert float(losses[-1]) < 1e-4 < 1 < float(losses[0])
