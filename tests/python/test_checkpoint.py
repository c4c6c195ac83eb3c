import json
import os
import re
import resource
import shutil
import signal
import threading
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import Daemon, status_bytes, wait_until
from reference import (
    STATES,
    Gpt,
    parameters,
    randomize_grads,
    read_safetensors,
    same_bits,
    snapshot,
)
from torch import nn

MANIFEST = "offloadd-manifest.json"


class Run:
    """Two groups, a schedule, a dynamic loss scale, accumulation, and an overflow at step 3."""

    def __init__(self, seed, device="cpu", bucket_size=None, **options):
        torch.manual_seed(seed)
        self.model = Gpt().to(device, torch.bfloat16)
        named = list(self.model.named_parameters())
        groups = [
            {"params": [item for item in named if item[1].ndim > 1]},
            {
                "params": [item for item in named if item[1].ndim == 1],
                "weight_decay": 0,
                "tag": "flat",
            },
        ]
        scale = {"initial": 4, "window": 3, "hysteresis": 1}
        self.optimizer = offloadd.AdamW(
            groups, lr=0.01, max_grad_norm=1.0, loss_scale=scale, **options
        )
        self.wrapped = offloadd.DataParallel(self.model, self.optimizer, bucket_size)
        self.device = device

    def train(self, steps):
        for step in steps:
            for turn in range(2):
                loss = self.wrapped(Gpt.batch(step, turn, device=self.device))
                self.optimizer.scale(loss * (torch.inf if step == 3 else 1)).backward()
            self.optimizer.step(extra=b"after\0%d" % step)
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.9
        return self

    def facts(self):
        state = self.optimizer.state_dict()
        steps = [int(entry["step"]) for entry in state["state"].values()]
        return state["param_groups"], state["offloadd"], steps, self.optimizer.last_step.extra

    def equals(self, other):
        assert self.facts() == other.facts()
        return same_bits(*(snapshot(r.optimizer, r.model.parameters()) for r in (self, other)))


@pytest.mark.parametrize(("before", "after"), [("ram", "nvme"), ("nvme", "ram")])
@pytest.mark.parametrize("saved_at", [0, 5])
def test_saving_and_restarting_everything_changes_no_bit(device, tmp_path, saved_at, before, after):
    with Daemon("--nvme-dir", tmp_path / "swap") as daemon:
        first = Run(0, device, storage=before, address=daemon.address).train(range(saved_at))
        assert first.optimizer.save(tmp_path / "a" / "b") is None
        first.optimizer.close()
    shutil.rmtree(tmp_path / "swap")
    second = Run(1, device, storage=after)
    second.wrapped(Gpt.batch(9, device=device)).backward()  # A load forgets this.
    second.optimizer.load(tmp_path / "a" / "b")
    assert second.train(range(saved_at, 10)).equals(Run(0, device).train(range(10)))


def test_it_loads_with_other_buckets_and_over_grpc(daemon, tmp_path):
    first = Run(0, bucket_size=100, address=daemon.tcp).train(range(5))
    first.optimizer.save(tmp_path)
    second = Run(1, bucket_size=3000, address=daemon.tcp).train(range(2))
    second.optimizer.load(tmp_path)
    assert second.equals(first)


def stepped(*shapes, steps=1, **options):
    params = parameters(*shapes)
    optimizer = offloadd.AdamW([(f"w{i}", param) for i, param in enumerate(params)], **options)
    for _ in range(steps):
        randomize_grads(params)
        optimizer.step(extra=b"position")
    return params, optimizer


@pytest.mark.parametrize("storage", ["ram", "nvme"])
def test_a_background_save_holds_one_step_while_training_goes_on(tmp_path, storage):
    params, optimizer = stepped((12_000_000,), (5,), storage=storage)
    expected = snapshot(optimizer, params)
    future = optimizer.save(tmp_path, wait=False)
    params[1].data += 1
    optimizer.step()
    optimizer.step()
    assert future.result(60) is None
    optimizer.load(tmp_path)
    assert optimizer.last_step.number == 1
    assert same_bits(snapshot(optimizer, params), expected)


def test_a_background_save_reports_its_failure_and_the_job_goes_on(tmp_path, caplog):
    _, optimizer = stepped((3,))
    (tmp_path / "file").touch()
    with pytest.raises(offloadd.StorageError, match="file"):
        optimizer.save(tmp_path / "file", wait=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        error = optimizer.save(tmp_path, wait=False).exception(60)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(error, offloadd.StorageError)
    assert re.search(r"master-0-0.safetensors': File too large", str(error))
    assert "not saved" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    optimizer.step()
    optimizer.save(tmp_path)


def test_the_files_are_as_the_manual_says(tmp_path):
    """Read with the reference libraries, and none of our code."""
    import xxhash  # A GPU pack lacks it.

    params, optimizer = stepped((700, 500), (), (0, 2), steps=2)
    optimizer.save(tmp_path)
    text = (tmp_path / MANIFEST).read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text[60:])
    assert (manifest["version"], manifest["steps"]) == (2, 2)
    (stage,) = manifest["stages"]
    assert [(t["name"], t["shape"], t["steps"]) for t in stage["tensors"]] == [
        ("w0", [700, 500], 2),
        ("w1", [], 2),
        ("w2", [0, 2], 2),
    ]
    data = tmp_path / manifest["folder"]
    assert (data / "extra-0-0.bin").read_bytes() == b"position"
    assert len(list(data.iterdir())) == 4
    for state in STATES:
        raw = (data / f"{state}-0-0.safetensors").read_bytes()
        sums = "".join(
            xxhash.xxh3_64_hexdigest(raw[at : at + 2**20]) for at in range(0, len(raw), 2**20)
        )
        assert stage["ranks"][0][state] == {"bytes": len(raw), "checksums": sums}
        values = read_safetensors(data / f"{state}-0-0.safetensors")
        assert values.keys() == {"w0[0:350000]", "w1[0:1]"}
        assert torch.equal(values["w0[0:350000]"], optimizer.read(params[0], state).flatten())


def test_a_checkpoint_of_format_1_loads():
    weight, bias = parameters((3, 40), (3,), dtype=torch.bfloat16)
    optimizer = offloadd.AdamW([("weight", weight), ("bias", bias)], loss_scale="dynamic")
    optimizer.load(Path(__file__).parent / "data" / "checkpoint_v1")
    # Two ranks made one step with lr 0.5 and no decay, from ones, on gradients of 2.
    assert (optimizer.last_step.number, optimizer.last_step.extra) == (1, b"rank 0")
    assert (optimizer.param_groups[0]["lr"], optimizer.last_step.loss_scale) == (0.5, 8)
    for param in (weight, bias):
        assert (param == 0.5).all()
        for state, value in zip(STATES, (0.5, 0.2, 0.004), strict=True):
            assert torch.allclose(optimizer.read(param, state), torch.tensor(value))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap_spans(path):
    data = path.read_bytes()
    path.write_bytes(
        data[: 1 << 20] + data[2 << 20 : 3 << 20] + data[1 << 20 : 2 << 20] + data[3 << 20 :]
    )


DAMAGE = {
    "first byte": lambda path: flip(path, 0),
    "middle": lambda path: flip(path, path.stat().st_size // 2),
    "last byte": lambda path: flip(path, -1),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "missing": Path.unlink,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "another": lambda path: shutil.copy(
        next(p for p in sorted(path.parent.rglob("*.safetensors")) if p != path), path
    ),
    "spans swapped": swap_spans,
}


def test_any_damage_is_named_and_leaves_the_job_as_it_was(tmp_path):
    params, optimizer = stepped((900_000,), (3,))
    optimizer.save(tmp_path)
    optimizer.step(extra=b"later")
    expected = snapshot(optimizer, params)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 5
    for path in files:
        whole = path.read_bytes()
        for name, damage in DAMAGE.items():
            if name == "spans swapped" and len(whole) < 3 << 20:
                continue
            damage(path)
            with pytest.raises(offloadd.StorageError, match=path.name):
                optimizer.load(tmp_path)
            path.unlink(missing_ok=True)
            path.write_bytes(whole)
    assert same_bits(snapshot(optimizer, params), expected)
    assert (optimizer.last_step.number, optimizer.last_step.extra) == (2, b"later")
    optimizer.load(tmp_path)
    assert (optimizer.last_step.number, optimizer.last_step.extra) == (1, b"position")


def test_a_mismatch_names_the_tensors(tmp_path):
    stepped((2, 3), (4,), (5,))[1].save(tmp_path)
    named = zip(("w0", "w1", "new\n"), parameters((3, 2), (4,), (5,)), strict=True)
    with pytest.raises(offloadd.ConfigError) as caught:
        offloadd.AdamW(named).load(tmp_path)
    for part in ("It lacks 'new\\x0a'", "frozen, 'w2'", "'w0' is [2, 3] in group 0, not [3, 2]"):
        assert part in str(caught.value)
    with pytest.raises(offloadd.StorageError, match="does not exist"):
        stepped((1,))[1].load(tmp_path / "nowhere")


def test_a_tensor_that_never_stepped_may_be_frozen_at_the_load(tmp_path):
    params, first = stepped((3,), (4,), steps=0)
    randomize_grads(params[:1])
    first.step()
    first.save(tmp_path)
    others, second = stepped((3,), steps=0)
    second.load(tmp_path)
    assert same_bits(others, params[:1])


def test_names_stay_text_and_unnamed_parameters_pair_by_position(tmp_path):
    names = ["../../x", 'a"\n\\', "w[0:1]", "w", "__metadata__", "é€"]
    params = parameters(*[(i + 1,) for i in range(len(names))])
    first = offloadd.AdamW(zip(names, params, strict=True))
    first.save(tmp_path)
    others = parameters(*[p.shape for p in params])
    offloadd.AdamW(reversed(list(zip(names, others, strict=True)))).load(tmp_path)
    assert same_bits(others, params)
    others = parameters(*[p.shape for p in params])
    offloadd.AdamW(others).load(tmp_path)
    assert same_bits(others, params)


def test_edits_and_views_are_followed_both_ways(tmp_path):
    param = nn.Parameter(torch.randn(4, 6).T)
    optimizer = offloadd.AdamW([param])
    param.data.clamp_(-0.1, 0.1)
    expected = param.detach().clone()
    optimizer.save(tmp_path)
    param.data.zero_()
    optimizer.load(tmp_path)
    assert torch.equal(param, expected)
    assert torch.equal(optimizer.read(param, "master"), expected)


def test_a_killed_save_leaves_the_earlier_one_and_the_next_clears_up(tmp_path):
    params, optimizer = stepped((4_000_000,))
    optimizer.save(tmp_path)
    expected = snapshot(optimizer, params)
    (tmp_path / "notes.txt").write_text("the user's own")
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # It ends the process at the limit.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (9_000_000, 9_000_000))
            stepped((4_000_000,), steps=2)[1].save(tmp_path)
        finally:
            os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGXFSZ
    assert len(list(tmp_path.iterdir())) == 4
    optimizer.load(tmp_path)
    assert same_bits(snapshot(optimizer, params), expected)
    optimizer.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_hundred_saves_leak_nothing(tmp_path):
    def footprint():
        pids = (os.getpid(), daemon.pid)
        return (
            [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]
            + [Path(f"/proc/{pid}/maps").read_text().count("memfd") for pid in pids]
            + [threading.active_count(), len(list(tmp_path.rglob("*")))]
        )

    with Daemon() as daemon:
        _, optimizer = stepped((600_000,), address=daemon.address)
        for save in range(110):
            optimizer.step()
            optimizer.save(tmp_path, wait=False).result()
            if save == 9:
                optimizer.load(tmp_path)
                before, memory = footprint(), (status_bytes("VmRSS"), daemon.status_bytes("VmRSS"))
        wait_until(lambda: all(a <= b for a, b in zip(footprint(), before, strict=True)))
        assert (
            status_bytes("VmRSS") - memory[0] < 64 << 20
        )  # A save takes 9 MiB, which arenas may keep.
        assert daemon.status_bytes("VmRSS") - memory[1] < 2 << 20
        optimizer.close()


def test_save_and_load_take_a_small_fixed_buffer(tmp_path):
    params = [nn.Parameter(torch.ones(48 << 20, dtype=torch.bfloat16))]  # 576 MiB of state.
    with Daemon() as daemon:
        optimizer = offloadd.AdamW(params, address=daemon.address)
        params[0].grad = params[0].detach().clone()
        optimizer.step()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status_bytes("VmHWM") + daemon.status_bytes("VmHWM")
        optimizer.save(tmp_path)
        optimizer.load(tmp_path)
        assert status_bytes("VmHWM") + daemon.status_bytes("VmHWM") - before < 48 << 20
        optimizer.close()
