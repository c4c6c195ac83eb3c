"""The wheel, and pip's build from git, each in an environment of its own."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers
from daemons import ROOT, output_of


@pytest.fixture(scope="module")
def site(open_folder):
    """Torch and transformers are gigabytes, so they are linked in from this environment."""
    for home in {sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])}:
        output_of("cp", "-alT", home, open_folder / "site")
    config = transformers.GPT2Config(vocab_size=384, n_positions=32, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(open_folder / "model")
    transformers.ByT5Tokenizer().save_pretrained(open_folder / "model")
    shutil.copy(ROOT / "examples/finetune.py", open_folder)
    output_of("chmod", "-R", "a+rX", open_folder / "model")
    return open_folder / "site"


def install_and_finetune(folder, site, source, env, user):
    folder.mkdir()
    shutil.chown(folder, user)
    output_of("/usr/bin/python3", "-m", "venv", folder / "venv", user=user, env=env)
    next(folder.glob("venv/lib/*/site-packages")).joinpath("site.pth").write_text(str(site))
    output_of(folder / "venv/bin/pip", "install", source, env=env, user=user, cwd=folder)
    tiny = ("--model", site.parent / "model", "--length=32", "--lr=1e-2")
    for runner in ("root", "nobody"):
        home = folder / runner
        home.mkdir()
        shutil.chown(home, runner)
        options = {"env": {"HOME": str(home), "PATH": "/nowhere"}, "user": runner, "cwd": home}
        printed = output_of(
            folder / "venv/bin/python", site.parent / "finetune.py", *tiny, **options
        )
        first, last = re.search(r"offloadd: loss ([\d.]+) -> ([\d.]+)", printed).groups()
        assert float(last) < float(first) - 1
        assert "ok    steps" in output_of(folder / "venv/bin/offloadctl", "doctor", **options)


def test_the_wheel_needs_no_compiler_and_no_root(open_folder, site):
    wheel = shutil.copy(next((ROOT / "build/dist").glob("*manylinux*.whl")), open_folder)
    audit = Path(os.environ["OFFLOADD_CACHE"], "wheel-tools/bin/auditwheel")
    tag = re.search(r"manylinux_\d+_\d+_\w+", wheel)[0]
    assert f'platform tag: "{tag}"' in " ".join(output_of(audit, "show", wheel).split())
    assert "THIRD_PARTY_LICENSES" in output_of("python3", "-m", "zipfile", "-l", wheel)
    install_and_finetune(open_folder / "wheel", site, wheel, {"PATH": "/nowhere"}, "nobody")


@pytest.mark.timeout(1800)
def test_pip_builds_it_from_git(open_folder, site):
    env = {**os.environ, "PYTHONPATH": ""}
    install_and_finetune(open_folder / "git", site, f"git+file://{ROOT}", env, "root")
