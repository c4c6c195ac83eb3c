import os
import re
import subprocess
import sys
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import Daemon, wait_until
from reference import Reference, parameters, randomize_grads, same_bits, snapshot
from torch import nn

SHAPES = [(7,), (1025,), (3_000_001,), (0,), (131_072,), (33, 65), (5_000_003,)]


class Bowl(nn.Module):
    def __init__(self, shapes, dtype, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(parameters(*shapes, dtype=dtype, device=device))

    def forward(self, turn):
        used = [w for i, w in enumerate(self.weights) if (i, turn % 2) != (1, 0)]
        return sum((w * (w + turn)).float().mean() for w in used)


def train(daemon, storage, dtype, passes, device, steps=4):
    model = Bowl(SHAPES, dtype, device)
    optimizer = offloadd.AdamW(
        model.named_parameters(),
        lr=0.01,
        max_grad_norm=1.0,
        storage=storage,
        address=daemon.address,
    )
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=1_000_000)
    norms = []
    for step in range(steps):
        for turn in range(passes):
            wrapped(step + turn).backward()
        optimizer.step()
        norms.append(optimizer.last_step.grad_norm)
    result = snapshot(optimizer, model.parameters()), norms
    shard = daemon.ask("jobs")["jobs"][0]["shards"][0]
    optimizer.close()
    return result, shard["nvme_bytes"] / shard["parameters"]


@pytest.mark.parametrize(
    ("dtype", "passes"), [(torch.bfloat16, 1), (torch.bfloat16, 3), (torch.float32, 2)]
)
def test_ram_nvme_and_mixed_stores_give_the_same_bits(device, tmp_path, dtype, passes):
    limit = f"{150 + 16 * dtype.itemsize}MiB"
    with (
        Daemon("--nvme-dir", tmp_path) as roomy,
        Daemon("--nvme-dir", tmp_path, "--memory-limit", limit) as tight,
    ):
        (expected, norms), on_disk = train(roomy, "auto", dtype, passes, device)
        assert on_disk == 0
        for daemon, storage, least, most in (
            (roomy, "nvme", 12, 16.1),
            (tight, "auto", 2, 11.9 + 4 * (passes > 1)),
        ):
            result, on_disk = train(daemon, storage, dtype, passes, device)
            assert least <= on_disk <= most
            assert same_bits(result[0], expected)
            assert result[1] == norms


def test_nvme_matches_torch():
    params = parameters((7,), (300_001,), (2, 3))
    optimizer, reference = offloadd.AdamW(params, storage="nvme"), Reference(params)
    for _ in range(5):
        randomize_grads(params)
        norm = reference.step()
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    reference.assert_matches(optimizer)


@pytest.mark.long
def test_state_of_four_times_the_memory_limit_trains_saves_and_loads_within_it(tmp_path):
    count = 96 << 20
    limit = 12 * count // 4
    params = [nn.Parameter(torch.ones(count // 8, dtype=torch.bfloat16)) for _ in range(8)]
    with Daemon("--nvme-dir", tmp_path, "--memory-limit", str(limit)) as daemon:
        with pytest.raises(offloadd.CapacityError, match=r'needs 1\.3\d GiB.*storage="auto"'):
            offloadd.AdamW(params, address=daemon.address)
        optimizer = offloadd.AdamW(
            params, lr=0.25, weight_decay=0, storage="nvme", address=daemon.address
        )
        wrapped = offloadd.DataParallel(nn.ParameterList(params), optimizer)
        for passes in (1, 2):
            for _ in range(passes):
                torch.autograd.backward(params, [torch.full_like(params[0], 1 / passes)] * 8)
            optimizer.step()
        optimizer.save(tmp_path / "saved")
        optimizer.load(tmp_path / "saved")
        assert all((param == 0.5).all() for param in wrapped.parameters())
        assert daemon.status_bytes("VmHWM") < limit
        optimizer.close()


def state_files(daemon, folder):
    return [fd for fd, target in daemon.descriptors().items() if target.startswith(f"{folder}/")]


def test_jobs_share_a_folder_and_leave_nothing_in_it(tmp_path):
    with (
        Daemon("--nvme-dir", tmp_path / "new") as first,
        Daemon("--nvme-dir", tmp_path / "new") as second,
    ):
        jobs = []
        for sign, daemon in ((1, first), (-1, first), (1, second)):
            param = nn.Parameter(torch.zeros(200_000))
            param.grad = torch.full_like(param, sign)
            jobs.append(
                (sign, param, offloadd.AdamW([param], 1, storage="nvme", address=daemon.address))
            )
        for sign, param, optimizer in jobs:
            optimizer.step()
            assert torch.allclose(param, torch.tensor(-1.0 * sign))
        # With no name, a file goes with its last descriptor, however the daemon ends.
        assert {os.stat(fd).st_nlink for fd in state_files(second, tmp_path / "new")} == {0}
        assert list((tmp_path / "new").iterdir()) == []
        for _, _, optimizer in jobs:
            optimizer.close()
        wait_until(lambda: not state_files(first, tmp_path / "new"))


def test_space_is_reserved_at_admission(tmp_path):
    with Daemon("--nvme-dir", tmp_path) as daemon:
        optimizer = offloadd.AdamW(parameters((1 << 20,)), storage="nvme", address=daemon.address)
        about = os.stat(state_files(daemon, tmp_path)[0])
        assert about.st_blocks * 512 >= about.st_size == 2 * 12 << 20  # With the spare slots.
        optimizer.close()


@pytest.mark.parametrize("damage", ["flipped", "swapped", "cut", "zeroed"])
def test_a_damaged_block_is_an_error_that_names_the_folder(tmp_path, damage):
    params = parameters((40 << 17,))
    with Daemon("--nvme-dir", tmp_path) as daemon:
        optimizer = offloadd.AdamW(params, storage="nvme", address=daemon.address)
        slot = 12 << 17
        with state_files(daemon, tmp_path)[0].open("r+b", buffering=0) as file:
            data = bytearray(file.read())
            if damage == "flipped":
                data[5::slot] = bytes(byte ^ 1 for byte in data[5::slot])
            data = {
                "swapped": data[slot:] + data[:slot],
                "cut": b"",
                "zeroed": bytes(len(data)),
            }.get(damage, data)
            file.seek(0)
            file.write(data)
            file.truncate()
        randomize_grads(params)
        with pytest.raises(
            offloadd.DataLossError, match=rf"read block \d+ .*{re.escape(str(tmp_path))}"
        ):
            optimizer.step()
        with pytest.raises(offloadd.DataLossError):
            optimizer.read(params[0], "master")


def test_nvme_needs_a_folder_and_auto_does_not():
    with Daemon() as daemon:
        with pytest.raises(offloadd.ConfigError, match="--nvme-dir"):
            offloadd.AdamW(parameters((3,)), storage="nvme", address=daemon.address)
        offloadd.AdamW(parameters((3,)), storage="auto", address=daemon.address).close()
    with pytest.raises(offloadd.ConfigError, match="not 'ssd'"):
        offloadd.AdamW(parameters((3,)), storage="ssd")


def test_a_daemon_that_the_library_starts_takes_its_folder_from_the_environment(tmp_path):
    script = """
import offloadd, subprocess, torch
optimizer = offloadd.AdamW([torch.nn.Parameter(torch.ones(9))], storage="nvme")
subprocess.run([offloadd._commands.NATIVE / "offloadctl", "status"])
"""
    env = {**os.environ, "OFFLOADD_ADDRESS": "", "OFFLOADD_NVME_DIR": "swap"}
    said = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=tmp_path, text=True)
    assert str(Path(tmp_path) / "swap") in said
