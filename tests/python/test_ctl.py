"""offloadctl's plan, doctor and top, and its commands over several daemons."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import struct
import subprocess
import termios
import unicodedata

import offloadd
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from daemons import ROOT, Daemon, run
from forked import succeed
from offloadd._commands import NATIVE


def plan(*arguments):
    return json.loads(run("offloadctl", "plan", *arguments, "--json").stdout)


@pytest.mark.parametrize(
    ("kind", "storage", "passes"), [("AdamW", "nvme", 2), ("Lion", "ram", 1), ("AdamW", "auto", 2)]
)
def test_plan_is_within_5_percent_of_the_peak(tmp_path, kind, storage, passes, record_property):
    model = torch.nn.Sequential(
        *(torch.nn.Linear(2000, 2000, dtype=torch.bfloat16) for _ in range(8))
    )
    buffers = {"0.attn.bias": torch.ones(1, 1, 900, 900), "ids": torch.arange(9)}
    safetensors.torch.save_file(model.state_dict() | buffers, tmp_path / "a.safetensors")
    with Daemon("--nvme-dir", tmp_path, "--memory-limit", "512MiB") as daemon:
        flags = ["--optimizer", kind, "--storage", storage, *["--accumulate"] * (passes - 1)]
        planned = daemon.ask("plan", tmp_path, *flags)
        config = {"train_batch_size": passes, "gradient_accumulation_steps": passes}
        optimizer = getattr(offloadd, kind)(
            model.parameters(), storage=storage, address=daemon.address
        )
        engine = offloadd.initialize(model=model, optimizer=optimizer, config=config)[0]
        for _ in range(2 * passes):
            engine.backward(engine(torch.ones(1, 2000).to(engine.device, torch.bfloat16)).sum())
            engine.step()
        engine.optimizer.synchronize()
        record_property("plan_over_peak", planned["ram_bytes"] / daemon.status_bytes("VmHWM"))
        assert (planned["parameters"], planned["fits"]) == (8 * 2000 * 2001, True)
        assert planned["ram_bytes"] == pytest.approx(daemon.status_bytes("VmHWM"), rel=0.05)
        (shard,) = daemon.ask("jobs")["jobs"][0]["shards"]
        assert (
            planned["nvme_bytes"] - (64 << 20)
            < 1.05 * shard["nvme_bytes"]
            <= 1.05 * planned["nvme_bytes"]
        )
        engine.destroy()
    dist.destroy_process_group()


def test_plan_says_what_would_fit(tmp_path):
    short = run("offloadctl", "plan", "7B", "--memory", "64GiB")
    assert short.returncode == 1
    assert 'storage="auto" it fits' in short.stderr
    assert plan("7e9", "--memory", "64GiB", "--nodes", "2")["fits"]
    assert plan("7B", "--memory", "8GiB", "--trainable", "40M")["fits"]
    large = ("70b", "--memory", "2TiB", "--ranks", "8", "--gpu-memory", "80GB")
    assert "stage 3" in plan(*large)["advice"]
    assert plan(*large, "--sharded")["gpu_bytes"] == 2 * (70e9 / 8 + 4 * 2**23)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    for words, message in [
        (["7GB"], "not a count of parameters"),
        ([tmp_path], "not a safetensors file"),
        (["7B", "--ranks", "0"], "--ranks"),
        (["7B", "--histogram"], "plan takes no --histogram"),
    ]:
        result = run("offloadctl", "plan", *words)
        assert (result.returncode, message in result.stderr) == (2, True)


def test_doctor_runs_steps_on_both_stores_and_fails_without_a_daemon(tmp_path):
    with Daemon("--nvme-dir", tmp_path, "--memory-limit", "256MiB") as daemon:
        results = {c["check"]: c["result"] for c in daemon.ask("doctor")["checks"]}
        assert (results["steps"], results["steps on NVMe"], results["restarts"]) == (
            "ok",
            "ok",
            "warn",
        )
        assert {
            "memory",
            "CPUs",
            "memlock",
            "io_uring",
            "huge pages",
            "NUMA",
            "SIMD",
            "bandwidth",
        } < results.keys()
        assert daemon.ask("jobs")["jobs"] == []
    failed = daemon.ctl("doctor")
    assert failed.returncode == 1
    assert re.search(r"fail +steps.*\n.*start one with", failed.stdout)


def frame_of_top(daemon, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 10, columns, 0, 0))
    before = termios.tcgetattr(theirs)
    command = [NATIVE / "offloadctl", "--address", daemon.address, "top"]
    top = subprocess.Popen(command, stdin=theirs, stdout=theirs, env={"LANG": "C.UTF-8"})
    shown = b""
    for end, key in ((b"\x1b[10H", b"q"), (b"\x1b[?1049l", b"")):
        while end not in shown:
            assert select.select([ours], [], [], 30)[0]
            shown += os.read(ours, 1 << 16)
        os.write(ours, key)
    assert top.wait(30) == 0
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)
    return re.findall(r"\x1b\[K(?:\x1b\[1m)?(.*?)\x1b\[m", shown.decode())[:10]


def test_top_fits_the_terminal_and_gives_it_back():
    with Daemon() as daemon:
        param = torch.nn.Parameter(torch.ones(1))
        optimizer = offloadd.AdamW([("w", param)], job="微调\x1b[2J" * 9, address=daemon.address)
        for value in (0, 1, 2, 3, torch.inf, 7):
            param.grad = torch.full([1], 1.0 * value)
            optimizer.step()
        for columns in (200, 80, 40, 5):
            lines = frame_of_top(daemon, columns)
            widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in s) for s in lines]
            assert max(widths) <= columns
            text = "".join(lines)
            assert "\x1b" not in text
            assert ("▁▂▃▄x█" in text, "'w' overflowed" in text) == (columns > 5, columns > 5)
            assert ("GB/S" in text) == (columns == 200)
        assert len(daemon.ask("top")["jobs"][0]["shards"][0]["recent"]) == 6
        optimizer.close()


def train_on_own_daemon(rank, addresses):
    param = torch.nn.Parameter(torch.arange(64.0))
    options = {"process_group": dist.group.WORLD, "address": addresses[rank], "job": "my-run"}
    optimizer = offloadd.AdamW([("model.embed.weight", param)], **options)
    param.grad = torch.arange(64.0)
    optimizer.step()
    return optimizer.read(param, "exp_avg")


def test_several_daemons_answer_as_one():
    with Daemon("--listen", "127.0.0.1:0") as first, Daemon() as second:
        moment = succeed(2, train_on_own_daemon, [first.address, second.address])[0]
        both = ("--address", second.address)
        assert [d["pid"] for d in first.ask(*both, "status")["daemons"]] == [first.pid, second.pid]
        both += ("--address", first.tcp)  # The first again.
        assert "no tensor 'x*'" in first.ctl(*both, "inspect", "my-run", "*", "x*").stderr
        assert "covers 1 of 2 ranks" in first.ctl("inspect", "my-run", "*").stderr
        assert first.ctl(*both, "inspect", "my-run", "*").stderr == ""
        (job,) = first.ask(*both, "jobs")["jobs"]
        assert [shard["address"] for shard in job["shards"]] == [first.address, second.address]
        (tensor,) = first.ask(*both, "inspect", "my-run", "*", "--histogram")["tensors"]
        assert tensor["norms"]["exp_avg"] == pytest.approx(moment.norm().item())
        assert tensor["gradient_norm"] == pytest.approx(10 * moment.norm().item())
        assert sum(tensor["histograms"][1]["counts"]) == 63
        pieces = first.ask(*both, "inspect", "my-run", tensor["name"], "--slice", "exp_avg:30:40")[
            "pieces"
        ]
        assert [v for piece in pieces for v in piece["values"]] == moment[30:40].tolist()
        manual = (ROOT / "docs/monitoring.md").read_text()
        for line in re.findall(r"^offloadctl (.*)", manual, re.M):
            words = shlex.split(
                line.replace("node1:7800", first.address).replace("node2:7800", second.address),
                True,
            )
            assert first.ctl(*words).returncode == 0, line
        partly = first.ctl("--address", f"{first.address}.gone", "jobs")
        assert (partly.returncode, "my-run" in partly.stdout, ".gone" in partly.stderr) == (
            1,
            True,
            True,
        )
        assert first.ask(*both, "drop", "my-run", "--force") == {"shards": 2}


def test_drop_frees_only_what_was_meant():
    with Daemon() as daemon:
        optimizer = offloadd.AdamW(
            torch.nn.Linear(1, 1).parameters(), job="precious", address=daemon.address
        )
        optimizer.step()
        job = daemon.ask("jobs")["jobs"][0]["id"]
        assert "no job matches" in daemon.ctl("drop", job[0], "--force").stderr
        assert "leave out --stage" in daemon.ctl("drop", job, "--force", "--stage", "1").stderr
        assert (
            daemon.ctl("drop", job[:4], "--force").stdout == f"freed 1 shard of {job} 'precious'\n"
        )


def test_plan_says_what_a_flag_does_not_do(tmp_path):
    with Daemon() as daemon:
        assert "--sharded" in daemon.ctl("plan", "7B", "--stage", "3").stderr
        said = daemon.ctl("plan", "1M", "--storage", "nvme", "--nvme-dir", tmp_path).stderr
        assert "would first need --nvme-dir" in said


def test_every_command_has_help():
    commands = re.findall(r"^  ([a-z]+) ", run("offloadctl", "--help").stdout, re.M)
    assert len(commands) == 8
    for command in commands:
        assert re.findall(r"^  ([a-z]+) ", run("offloadctl", command, "--help").stdout, re.M) == [
            command
        ]
