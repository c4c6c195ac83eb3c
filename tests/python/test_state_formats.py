"""Smaller state, and the moving average."""

import json
import math
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import Daemon
from forked import succeed
from reference import (
    Reference,
    parameters,
    randomize_grads,
    read_safetensors,
    relative_error,
    same_bits,
    snapshot,
)
from torch import nn

DATA = Path(__file__).parent / "data"
SHAPES = [(300, 1001), (7,), (33, 65)]
FORMATS = ["fp32", "bf16", "compact"]


def make(state_format, dtype=torch.bfloat16, shapes=SHAPES, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(p.detach() * 0.05) for p in parameters(*shapes, dtype=dtype)]
    named = [(f"w{i}", param) for i, param in enumerate(params)]
    return params, offloadd.AdamW(named, state_format=state_format, **options)


def train(params, optimizer, steps, unused=None):
    for step in steps:
        randomize_grads(params, step)
        if unused is not None:
            params[unused].grad = None
        optimizer.step()


def all_of(optimizer, params):
    return snapshot(optimizer, params) + [optimizer.read(p, "average") for p in params]


@pytest.mark.parametrize(("state_format", "bound"), [("bf16", 0.02), ("compact", 0.04)])
def test_it_follows_torch_in_weights_moments_and_norm(state_format, bound):
    params, optimizer = make(state_format, max_grad_norm=1.0, shapes=[(40, 501)])
    reference, start = Reference(params, max_grad_norm=1.0), params[0].detach().float()
    for step in range(100):
        randomize_grads(params, step)
        norm = reference.step()
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    for state, origin in (("master", start), ("exp_avg", 0), ("exp_avg_sq", 0)):
        ours, theirs = optimizer.read(params[0], state), reference.read(0, state)
        assert (
            1e-4
            < relative_error(ours - origin, theirs - origin)
            < bound * (1 + (state == "exp_avg"))
        )
    assert torch.equal(params[0], optimizer.read(params[0], "master").bfloat16())


def resumed(rank, state_format, folder, steps, options):
    """Loads the folder if it exists, trains on the same gradients on all ranks, and saves."""
    group = torch.distributed.group.WORLD
    params, optimizer = make(
        state_format, torch.float32, average_decay=0.9, process_group=group, **options
    )
    if folder.exists():
        optimizer.load(folder)
    train(params, optimizer, steps, unused=2 if steps[0] else None)
    optimizer.save(folder)
    return all_of(optimizer, params)


@pytest.mark.parametrize("state_format", FORMATS)
def test_resuming_on_other_ranks_and_storage_changes_no_bit(state_format, tmp_path):
    params, optimizer = make(state_format, torch.float32, average_decay=0.9)
    train(params, optimizer, range(2))
    train(params, optimizer, range(2, 6), unused=2)
    succeed(1, resumed, state_format, tmp_path / "c", range(2), {})
    succeed(2, resumed, state_format, tmp_path / "c", range(2, 4), {"storage": "nvme"})
    (state,) = succeed(1, resumed, state_format, tmp_path / "c", range(4, 6), {})
    assert same_bits(state, all_of(optimizer, params))


@pytest.mark.parametrize("saved", FORMATS)
def test_a_checkpoint_has_the_planes_as_they_are_and_loads_into_any_format(saved, tmp_path):
    params, optimizer = make(saved)
    train(params, optimizer, range(5))
    optimizer.save(tmp_path)
    size = sum(file.stat().st_size for file in tmp_path.glob("*/*")) / sum(map(math.prod, SHAPES))
    assert size == pytest.approx({"fp32": 12, "bf16": 8, "compact": 6}[saved], rel=0.01)
    manifest = json.loads((tmp_path / "offloadd-manifest.json").read_text())
    assert manifest["version"] == (2 if saved == "fp32" else 3)
    for loading in FORMATS:
        others, other = make(loading)
        train(others, other, [9])
        other.load(tmp_path)
        ours, theirs = snapshot(other, others), snapshot(optimizer, params)
        if loading in (saved, "fp32"):
            assert same_bits(ours, theirs)
        assert max(map(relative_error, ours, theirs)) < 0.015


@pytest.mark.parametrize("state_format", FORMATS)
def test_a_state_dict_resumes_exactly(state_format):
    params, optimizer = make(state_format, average_decay=0.5)
    train(params, optimizer, range(3))
    others, other = make(state_format, average_decay=0.5)
    train(others, other, [9])
    for ours, theirs in zip(others, params, strict=True):
        ours.data.copy_(theirs)
    other.load_state_dict(optimizer.state_dict())
    train(params, optimizer, [3])
    train(others, other, [3])
    assert same_bits(all_of(other, others), all_of(optimizer, params))


def test_a_checkpoint_of_version_3_and_a_state_dict_of_version_2_load():
    expected = torch.load(DATA / "state_dict_v2.pt")
    for state_format in ("compact", "fp32"):
        params, optimizer = make(state_format, shapes=[(5, 3), (4,)], average_decay=0.9)
        for load in (
            lambda o: o.load(DATA / "checkpoint_v3"),
            lambda o: o.load_state_dict(expected),
        ):
            train(params, optimizer, [9])
            load(optimizer)
            for index, param in enumerate(params):
                for state in ("exp_avg", "exp_avg_sq", "average"):
                    assert torch.equal(
                        optimizer.read(param, state), expected["state"][index][state]
                    )


def test_inspection_and_export_give_decoded_values(daemon, tmp_path):
    params, optimizer = make("compact", average_decay=0.5, job="decoded")
    train(params, optimizer, range(3))
    optimizer.save(tmp_path / "c")
    norms = daemon.ask("inspect", "decoded", "w0")["tensors"][0]["norms"]
    assert norms == pytest.approx(
        {s: float(optimizer.read(params[0], s).double().norm()) for s in norms}
    )
    assert len(norms) == 4
    shown = daemon.ctl("inspect", "decoded", "w1", "--slice", "exp_avg:2:5", "--json").stdout
    assert json.loads(shown)["pieces"][0]["values"] == pytest.approx(
        optimizer.read(params[1], "exp_avg")[2:5].tolist()
    )
    for source in ("decoded", tmp_path / "c"):
        for state, flags in (("master", []), ("average", ["--average"])):
            target = tmp_path / "w.safetensors"
            assert (
                daemon.ctl(
                    "export", source, target, "--dtype", "fp32", "--force", *flags
                ).returncode
                == 0
            )
            assert torch.equal(read_safetensors(target)["w0"], optimizer.read(params[0], state))
    optimizer.close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state_format": "int8"}, 'state_format must be "fp32", "bf16" or "compact"'),
        ({"state_format": "compact", "betas": (0.5, 0.999)}, 'cannot hold.*use "bf16"'),
        ({"state_format": "compact", "betas": (0.99, 0.95)}, 'cannot hold.*use "bf16"'),
        ({"state_format": "bf16", "betas": (0.9, 0.99999)}, 'cannot hold.*use "fp32"'),
        *(
            ({"average_decay": d}, r"a number in \[0, 1\)")
            for d in (1, -0.1, math.nan, "0.9", True)
        ),
    ],
)
def test_what_cannot_be_kept_is_refused(options, words):
    with pytest.raises(offloadd.ConfigError, match=words):
        offloadd.AdamW(parameters((3,)), **options)


def test_betas_that_change_later_are_refused_at_the_step_which_loses_nothing():
    params, optimizer = make("compact")
    optimizer.param_groups[0]["betas"] = (0.0, 0.999)
    with pytest.raises(offloadd.ConfigError, match="cannot hold"):
        train(params, optimizer, [0])
    optimizer.param_groups[0]["betas"] = (0.9, 0.95)
    optimizer.step()
    assert optimizer.last_step.number == 1


def test_a_live_job_resumes_only_in_its_own_format():
    params, optimizer = make("bf16", job="own format")
    train(params, optimizer, [0])
    with pytest.raises(offloadd.ConfigError, match='state_format "bf16", not Adam'):
        make("fp32", job="own format", resume=True)
    others, other = make("bf16", job="own format", resume=True)
    assert same_bits(others, params)
    other.close()


def test_a_refusal_and_plan_name_the_format_that_would_fit():
    with Daemon("--memory-limit", "140M") as daemon:
        for count, fits in ((8_500_000, "bf16"), (11_000_000, "compact")):
            with pytest.raises(offloadd.CapacityError, match=f'state_format="{fits}" it would fit'):
                make("fp32", shapes=[(count,)], address=daemon.address)
            assert f'state_format="{fits}"' in daemon.ctl("plan", str(count)).stderr
            make(fits, shapes=[(count,)], address=daemon.address)[1].close()


@pytest.mark.parametrize("storage", ["ram", "nvme"])
@pytest.mark.parametrize("state_format", ["fp32", "compact"])
def test_the_average_follows_fp64_without_a_gradient_too_but_not_in_a_skipped_step(
    state_format, storage
):
    params, optimizer = make(state_format, average_decay=0.9, storage=storage, lr=0.01)
    params[0].data.mul_(2)  # Weights that are loaded late are where the average starts.
    reference = [param.detach().double() for param in params]
    for step in range(8):
        randomize_grads(params, step)
        params[2].grad = None if step > 2 else params[2].grad
        params[1].grad[0] = math.inf if step == 5 else 1
        optimizer.step()
        for mean, param in zip(reference, params, strict=True) if step != 5 else ():
            mean.lerp_(optimizer.read(param, "master").double(), 0.1)
    for mean, param in zip(reference, params, strict=True):
        assert relative_error(optimizer.read(param, "average"), mean) < 1e-7


def use_the_average(_rank, stage, folder):
    def run(looks):
        torch.manual_seed(0)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
            "bf16": {
                "enabled": True,
                "bf16_optimizer_states": True,
                "bf16_master_weights_and_grads": True,
            },
            "zero_optimization": {"stage": stage},
            "offloadd": {"average_decay": 0.8},
        }
        engine, optimizer, _, _ = offloadd.initialize(model=nn.Linear(5, 3), config=config)
        data, weight = torch.eye(5).bfloat16(), engine.module.weight
        for step in range(4):
            engine.backward(engine(data).square().sum())
            engine.step()
            if looks and step:
                with optimizer.averaged(), torch.no_grad():
                    average = optimizer.read(weight, "average").bfloat16()
                    assert not torch.equal(average, optimizer.read(weight, "master").bfloat16())
                    assert torch.equal(
                        engine(data), nn.functional.linear(data, average, engine.module.bias)
                    )
                    weight.zero_()
                    engine.save_checkpoint(folder)
                    for call in (
                        optimizer.step,
                        optimizer.averaged().__enter__,
                        lambda: engine.load_checkpoint(folder, load_module_only=True),
                    ):
                        with pytest.raises(offloadd.ConfigError, match=r"inside averaged\(\)"):
                            call()
        if stage == 3:
            refused = pytest.raises(offloadd.ConfigError, match="inside GatheredParameters")
            with offloadd.zero.GatheredParameters(weight), refused, optimizer.averaged():
                pass
        moment = optimizer.read(weight, "exp_avg")
        assert torch.equal(moment, moment.bfloat16().float())
        state = [engine(data).detach(), *all_of(optimizer, [weight])[1:]]
        if looks:
            engine.load_checkpoint(folder)
            assert torch.equal(engine(data), state[0])
        engine.destroy()
        return state

    assert same_bits(run(True), run(False))


@pytest.mark.parametrize("stage", [2, 3])
def test_averaged_gives_the_model_the_average_and_leaves_no_trace(stage, tmp_path):
    succeed(2, use_the_average, stage, tmp_path)


def test_averaged_needs_an_average():
    with (
        pytest.raises(offloadd.ConfigError, match="give it average_decay"),
        make("fp32")[1].averaged(),
    ):
        pass


@pytest.mark.parametrize(
    ("first", "then"), [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_a_cast_inside_averaged_is_as_one_after_it(first, then):
    def run(inside):
        params, optimizer = make("fp32", first, average_decay=0.9)
        train(params, optimizer, range(3))
        optimizer.zero_grad()
        with optimizer.averaged():
            if inside:
                nn.ParameterList(params).to(then)
                optimizer.state_dict()
        nn.ParameterList(params).to(then)
        weights = [param.detach().clone() for param in params]
        train(params, optimizer, [3])
        return weights + all_of(optimizer, params)

    assert same_bits(run(True), run(False))


def test_a_backward_pass_inside_averaged_is_refused_and_leaves_no_trace():
    def run(errs):
        torch.manual_seed(0)
        model = nn.Linear(5, 3)
        optimizer = offloadd.AdamW(model.named_parameters(), average_decay=0.9)
        wrapped = offloadd.DataParallel(model, optimizer)
        for _ in range(3):
            wrapped(torch.eye(5)).square().sum().backward()
            optimizer.step()
            if errs:
                with optimizer.averaged(), pytest.raises(offloadd.ConfigError, match="averaged"):
                    wrapped(torch.eye(5)).sum().backward()
            optimizer.zero_grad()
        return all_of(optimizer, list(model.parameters()))

    assert same_bits(run(True), run(False))


@pytest.mark.parametrize("has_average", [False, True])
def test_weights_that_are_loaded_after_the_state_dict_give_the_same_average(has_average):
    params, optimizer = make("fp32", torch.float32, average_decay=0.5)
    train(params, optimizer, range(3), unused=2)
    params[2].data.mul_(3)
    saved = optimizer.state_dict()
    for entry in () if has_average else saved["state"].values():
        del entry["average"], entry["master"]
    averages = [optimizer.read(param, "average") for param in params] if has_average else params
    others, other = make("fp32", torch.float32, average_decay=0.5)
    for param in others:
        param.data.normal_()
    other.load_state_dict(saved)
    for ours, theirs in zip(others, params, strict=True):
        ours.data.copy_(theirs)
    assert same_bits([other.read(param, "average") for param in others], averages)


def test_compact_takes_a_state_dict_of_fp32_unless_it_would_cut_a_moment(capfd):
    params, optimizer = make("fp32", torch.float32)
    train(params, optimizer, range(3))
    saved = optimizer.state_dict()
    others, other = make("compact", torch.float32)
    for ours, theirs in zip(others, params, strict=True):
        ours.data.copy_(theirs)
    other.load_state_dict(saved)
    before = snapshot(other, others)
    saved["state"][1]["exp_avg"][3] = 40 * saved["state"][1]["exp_avg_sq"][3].sqrt()
    with pytest.raises(offloadd.ConfigError, match=r'cannot hold this state dict.*"bf16"'):
        other.load_state_dict(saved)
    assert same_bits(snapshot(other, others), before)
    assert "warning" not in capfd.readouterr().err
