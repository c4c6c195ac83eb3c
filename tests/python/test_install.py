"""What a user gets from the checkout: the installed package and the examples."""

import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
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


def test_finetune_takes_a_users_model_and_text(tmp_path):
    config = transformers.GPT2Config(vocab_size=384, n_positions=32, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("\ufeffthé quick brown fox\r\n" * 50)
    command = [
        sys.executable,
        ROOT / "examples/finetune.py",
        "--model",
        tmp_path,
        "--text",
        tmp_path / "text",
    ]
    printed = output_of(
        *command, "--length=32", "--lr=1e-2", "--compare", "--device=cpu", cwd=tmp_path
    )
    first, last = re.search(r"offloadd: loss ([\d.]+) -> ([\d.]+)", printed).groups()
    assert float(last) < float(first) / 4
    assert float(re.search(r"differ by at most ([\d.]+)", printed)[1]) < 0.1
    assert (tmp_path / "loss.png").stat().st_size > 1000
