"""Beside DeepSpeed itself, on CPUs.

Its own CPU Adam takes a minute to compile, so it steps with torch's unless TEST_FULL_SIZE is set.
"""

import importlib
import os
import pickle
import shutil
import sys

import offloadd
import pytest
import torch
from forked import succeed
from offloadd._config import schedules
from reference import STATES, Gpt, largest, largest_error

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the peer runs on CPUs")
STAGES, STEPS, SAVED_AT = (1, 2, 3), 16, 9
SCHEDULES = [
    ("WarmupLR", {"warmup_min_lr": [0.1, 0.2], "warmup_num_steps": 5}),
    ("WarmupDecayLR", {"total_num_steps": 12, "warmup_num_steps": 4, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 12, "warmup_num_steps": 1, "warmup_min_ratio": 0.2}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_staircase": True}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 0.5}),
    *(
        ("OneCycle", {"cycle_min_lr": 0.1, "cycle_max_lr": 1, "cycle_first_step_size": 6, **more})
        for more in (
            {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01},
            {"cycle_second_step_size": 9, "cycle_first_stair_count": 2},
        )
    ),
]


def rates(module, name, params):
    groups = [{"params": [torch.ones(1)], "lr": lr} for lr in (0.5, 0.7)]
    optimizer = torch.optim.Adam(groups)
    schedule, found = getattr(module, name)(optimizer, **params), []
    for step in range(20):
        found += [group["lr"] for group in optimizer.param_groups]
        found += [optimizer.param_groups[0]["betas"][0]] * (step > 0)
        schedule.step()
    return found


def script(library, rank, stage, save=None, load=None):
    """One training script, for either library."""
    torch.manual_seed(0)
    model = Gpt(width=10)
    model.blocks[0].out.bias.requires_grad_(False)
    if load:
        torch.nn.init.zeros_(model.blocks[0].out.bias)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1]},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0},
    ]
    adam = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
    adam |= {} if os.environ.get("TEST_FULL_SIZE") else {"torch_adam": True}
    offload = {"device": "cpu", "pin_memory": False}
    sizes = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, "sub_group_size": 500}
    warmup = {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "total_num_steps": 30}
    config = {
        "train_batch_size": 16,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 5},
        "optimizer": {"type": "Adam", "params": adam},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "zero_optimization": {"stage": stage, "offload_optimizer": offload, **sizes},
    }
    engine, optimizer, _, _ = library.initialize(
        model=model, model_parameters=groups, config=config
    )
    if load:
        assert engine.load_checkpoint(load)[1]["note"] == "kept"
    log, states = [], None
    for step in range(engine.global_steps, STEPS):
        if step == SAVED_AT:
            if save:
                engine.save_checkpoint(save, client_state={"note": "kept"})
            states = [
                read(library, optimizer, p, s)
                for p in model.parameters()
                if p.requires_grad
                for s in STATES
            ]
        for turn in range(2):
            loss = engine(Gpt.batch(step, turn, rank))
            engine.backward(loss * (1e6 if step in (2, 4, 5, 14) and rank == 0 else 1))
            engine.step()
        counts = (engine.global_steps, engine.skipped_steps, engine.global_samples)
        log.append((loss.item(), engine.get_lr()[0], (*counts, optimizer.loss_scale)))
    return log, states


def read(library, optimizer, param, state):
    if library is offloadd:
        return optimizer.read(param, state)
    if state == "master":
        return library.utils.safe_get_full_fp32_param(param).clone()
    if getattr(optimizer, "_hp_optimizer_states_linked", False):  # Too early, for torch's Adam.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()
    return library.utils.safe_get_full_optimizer_state(param, state).clone()


def under_deepspeed(rank, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # For ninja.
    os.environ.update(DS_ACCELERATOR="cpu", PATH=path)
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    found = {stage: script(deepspeed, rank, stage, save=folder / str(stage)) for stage in STAGES}
    theirs = deepspeed.runtime.lr_schedules
    return found, [rates(theirs, name, params) for name, params in SCHEDULES]


def under_offloadd(rank, stage, load):
    return script(offloadd, rank, stage, load=load)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, *succeed(2, under_deepspeed, folder)[0]


def assert_follows(ours, theirs, record_property):
    losses, lrs, counts = zip(*ours, strict=True)
    assert counts == tuple(entry[2] for entry in theirs)
    assert lrs == pytest.approx([entry[1] for entry in theirs], rel=1e-12)
    # At the step that doubles the loss scale, DeepSpeed applies half of the gradient.
    gaps = [abs(loss - entry[0]) for loss, entry in zip(losses, theirs, strict=True)]
    doubled = next(i for i in range(1, len(counts)) if counts[i][3] > counts[i - 1][3]) + 1
    record_property("gaps", (largest(gaps[:doubled]), largest(gaps)))
    assert largest(gaps[:doubled]) < 0.001
    assert largest(gaps) < 0.03


@pytest.mark.parametrize("stage", [2, 3])
def test_one_script_gives_the_same_rates_skips_and_losses(peer, stage, record_property):
    theirs = peer[1][stage][0]
    assert (theirs[-1][2][1], theirs[-1][0] < theirs[0][0] - 0.2) == (4, True)
    assert_follows(succeed(2, under_offloadd, stage, None)[0][0], theirs, record_property)


@pytest.mark.parametrize(("saved", "stage"), [(1, 2), (2, 3), (3, 3), (3, 1)])
def test_a_run_that_deepspeed_saved_goes_on(peer, saved, stage, record_property):
    log, states = succeed(2, under_offloadd, stage, peer[0] / str(saved))[0]
    theirs, expected = peer[1][saved]
    assert largest_error(states, expected) == 0
    assert_follows(log, theirs[SAVED_AT:], record_property)


def test_the_five_schedules_give_its_rates(peer):
    for (name, params), theirs in zip(SCHEDULES, peer[2], strict=True):
        assert rates(schedules, name, params) == pytest.approx(theirs, rel=1e-12), name


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.usefixtures("no_group_afterwards")
def test_it_loads_on_one_rank_runs_no_code_and_misses_no_rank(peer, tmp_path):
    folder = shutil.copytree(peer[0] / "2", tmp_path / "run")
    (path,) = folder.glob("*/mp_rank_00_model_states.pt")
    saved, _ = importlib.import_module("offloadd._engine.pickles").load(path)
    torch.save({**saved, "x": Intruder(tmp_path / "ran")}, tmp_path / "new", pickle, 2)
    (tmp_path / "new").replace(path)
    assert largest_error(script(offloadd, 0, 2, load=folder)[1], peer[1][2][1]) == 0
    assert not (tmp_path / "ran").exists()
    next(folder.glob("*/zero_pp_rank_1_*")).unlink()
    with pytest.raises(offloadd.StorageError, match="1 of 2 ranks"):
        script(offloadd, 0, 2, load=folder)
