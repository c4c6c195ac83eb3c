import json
import os
import pty
import subprocess
import threading

import offloadd
import pytest
import safetensors.torch
import torch
from daemons import Daemon, run
from offloadd._commands import NATIVE
from reference import read_safetensors
from torch import nn


@pytest.mark.parametrize("live", [False, True])
def test_transformers_loads_the_weights(daemon, tmp_path, live):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    optimizer = offloadd.AdamW(model.parameters(), lr=0.01, job="gpt 2")
    tokens = torch.arange(8)[None]
    offloadd.DataParallel(model, optimizer, bucket_size=1000)(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.save(tmp_path / "saved")
    source = "gpt 2" if live else tmp_path / "saved"
    said = daemon.ask("export", source, tmp_path / "out")
    assert (said["live"], said["step"], said["path"]) == (
        live,
        1,
        f"{tmp_path}/out/model.safetensors",
    )
    config.save_pretrained(tmp_path / "out")
    loaded, notes = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "out", dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(notes.values())
    assert torch.equal(loaded.eval()(tokens).logits, model.eval()(tokens).logits)
    for name, dtype in (("float32", torch.float32), ("fp16", torch.float16)):
        assert (
            daemon.ctl("export", source, tmp_path / "w.safetensors", "--dtype", name).returncode
            == 0
        )
        values = read_safetensors(tmp_path / "w.safetensors")
        for key, param in model.named_parameters():
            assert torch.equal(values[key], optimizer.read(param, "master").to(dtype))
    optimizer.close()


def test_a_job_that_is_training_is_exported_at_one_step(tmp_path):
    param = nn.Parameter(torch.zeros(6_000_000))
    param.grad = -torch.ones_like(param)
    done = threading.Event()
    with Daemon("--listen", "127.0.0.1:0") as daemon:
        # Each step adds exactly one.
        optimizer = offloadd.AdamW(
            [("module.w", param)], 1, (0, 0), 0, 0, job="j", address=daemon.address
        )
        assert "has not stepped" in daemon.ctl("export", "j", tmp_path).stderr
        optimizer.step()

        def train():
            while not done.is_set():
                optimizer.step()

        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            for _ in range(5):
                step = daemon.ask("export", "j", tmp_path)["step"]
                assert (read_safetensors(tmp_path / "model.safetensors")["w"] == step).all()
        finally:
            done.set()
            trainer.join()
        assert step > 1
        optimizer.close()


def test_a_file_with_other_tensors_is_kept(tmp_path):
    offloadd.AdamW([("head", nn.Parameter(torch.ones(3)))]).save(tmp_path / "saved")
    target = tmp_path / "out/model.safetensors"
    target.parent.mkdir()

    def export_over(names, *flags):
        safetensors.torch.save_file({name: torch.zeros(3) for name in names}, target)
        said = run("offloadctl", "export", tmp_path / "saved", target.parent, *flags).stderr
        assert read_safetensors(target)["head"].tolist() == [1, 1, 1]
        return said

    assert export_over(["head"]) == export_over(["head", "base"], "--force") == ""
    assert list(target.parent.iterdir()) == [target]
    for kept, base in ((f"{target}.old", "first"), (f"{target}.old2", "second")):
        assert kept in export_over(["head", base])
        assert set(safetensors.torch.load_file(kept)) == {"head", base}


def test_a_terminal_gets_a_progress_bar_and_a_failure_leaves_no_file(tmp_path):
    offloadd.AdamW([("w", nn.Parameter(torch.ones(900_000)))]).save(tmp_path / "saved")
    ours, theirs = pty.openpty()
    command = [NATIVE / "offloadctl", "export", tmp_path / "saved", tmp_path / "out", "--json"]
    assert json.loads(subprocess.check_output(command, stderr=theirs))["tensors"] == 1
    assert f"[{'#' * 24}] 100% of 3.44 MiB" in os.read(ours, 4096).decode()
    for fd in (ours, theirs):
        os.close(fd)
    with next((tmp_path / "saved").glob("*/master*")).open("r+b") as file:
        file.seek(3 << 20)
        file.write(b"x")
    result = run("offloadctl", "export", tmp_path / "saved", tmp_path / "second")
    assert result.returncode == 1
    assert "master-0-0.safetensors' is damaged" in result.stderr
    assert list((tmp_path / "second").iterdir()) == []
    (empty := tmp_path / "empty").mkdir()
    assert "no checkpoint in" in run("offloadctl", "export", empty, tmp_path / "x").stderr
