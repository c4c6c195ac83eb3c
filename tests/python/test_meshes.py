"""One optimizer over parameters on any device meshes."""

import contextlib
import json
import math
import random
import re
import subprocess
import sys
import time

import offloadd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from daemons import ROOT, Daemon, run
from forked import succeed
from meshes import CLIP, SETTINGS, Gated, spread, states_of, step_twin
from reference import largest_error, read_safetensors, same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="older meshes need a GPU")


def is_waiting(param):
    return hasattr(type(param), "_plain_class")


def follow_the_twin(_rank, layouts, folder):
    for number, (layout, streams) in enumerate(layouts):
        twin, model = Gated(), Gated()
        own, batches = spread(model, *layout)
        theirs = torch.optim.AdamW(twin.parameters(), **SETTINGS)
        optimizer = offloadd.AdamW(model.named_parameters(), max_grad_norm=CLIP, **SETTINGS)
        wrapped = offloadd.DataParallel(model, optimizer) if streams else model
        for step in range(4):
            for turn in range(2):
                (wrapped(model.batch(2 * step + turn, own)) / 2).backward()
            optimizer.step()
            assert [is_waiting(param) for param in model.parameters()] == [streams] * 8
            optimizer.zero_grad()
            losses = [twin(twin.batch(2 * step + t, i)) for t in range(2) for i in range(batches)]
            norm = step_twin(twin, theirs, losses)
            assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
            if step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
            if step == 2:
                with optimizer.released():
                    pass
        states = states_of(optimizer, model.parameters())
        with torch.no_grad():
            torch.testing.assert_close(model(model.batch(9, 0)), twin(twin.batch(9, 0)))
        assert largest_error(states, states_of(theirs, twin.parameters())) < 1e-4
        optimizer.save(folder / str(number))
        optimizer.close()
    return states


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (4, [((2, 2, 1), False), ((2, 2, 1), True), ((1, 1, 4), True), ((1, 2, 2), True)]),
        pytest.param(8, [((2, 2, 2), True)], marks=pytest.mark.long),
    ],
)
def test_each_layout_follows_one_process_and_loads_into_one(ranks, layouts, tmp_path):
    states = succeed(ranks, follow_the_twin, layouts, tmp_path)[-1]
    whole = Gated()
    optimizer = offloadd.AdamW(whole.named_parameters())
    optimizer.load(tmp_path / str(len(layouts) - 1))
    assert same_bits(states_of(optimizer, whole.parameters()), states)


def follow_transformers(rank, folder, layouts):
    def load(**options):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()

    def loss_of(model, step, index):
        draw = torch.Generator().manual_seed(100 * step + index)
        tokens = torch.randint(32, (1, 3), generator=draw)  # Most experts get none.
        return model(tokens, labels=tokens).loss

    for layout in layouts:
        config = transformers.distributed.DistributedConfig(**layout)
        twin, model = load(), load(distributed_config=config)
        theirs = torch.optim.AdamW(twin.parameters(), **SETTINGS)
        optimizer = offloadd.AdamW(model.named_parameters(), max_grad_norm=CLIP, **SETTINGS)
        for step in range(3):
            loss_of(model, step, rank // config.tp_size).backward()
            optimizer.step()
            optimizer.zero_grad()
            norm = step_twin(twin, theirs, [loss_of(twin, step, i) for i in range(config.dp_size)])
            assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5), layout
        ours = states_of(optimizer, [p for _, p in sorted(model.named_parameters())])
        expected = states_of(theirs, [p for _, p in sorted(twin.named_parameters())])
        assert largest_error(ours, expected) < 1e-3, layout
        optimizer.close()


@pytest.mark.parametrize(
    "layouts",
    [
        [{"tp_size": 2, "fsdp_size": 2, "ep_size": 2}],
        pytest.param(
            [
                {"fsdp_size": 4, "ep_size": 4},
                {"tp_size": 2, "fsdp_size": 2},
                {"tp_size": 4},
                {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
            ],
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_mixture_of_experts_that_transformers_has_split_follows_one_process(layouts, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 4}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, num_experts=8, num_experts_per_tok=2, **sizes, **counts
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path)
    succeed(4, follow_transformers, tmp_path, layouts)


def drawn_shapes(seed):
    draw = random.Random(seed)
    return [(), (40, 130), *([draw.randint(1, 9) for _ in range(n)] for n in (1, 2, 2, 3, 4))]


def drawn_layout(draw, whole, meshes):
    """A function that splits a tensor like `whole`."""
    if (mesh := draw.choice([*meshes, *meshes, None] if whole.dim() != 1 else meshes)) is None:
        return torch.clone
    placements = []
    for _ in range(mesh.ndim):
        kind, dim = draw.randrange(4) if whole.dim() else 0, draw.randrange(whole.dim() or 1)
        strided = _StridedShard(dim, split_factor=draw.randint(2, 3))
        placements.append([Replicate(), Shard(dim), Shard(dim), strided][kind])

    def split(tensor):
        local = tensor
        for d, placement in enumerate(placements):
            if not placement.is_replicate():
                pieces = placement._split_tensor(local, mesh.size(d), with_padding=False)[0]
                local = pieces[mesh.get_local_rank(d)]
        return DTensor.from_local(
            local.clone(), mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )

    return split


def train_drawn(seed, layout_seed, meshes, folder, steps):
    """Goes on from the folder, if it exists, with gradients that no layout changes."""
    draw, choices = torch.Generator().manual_seed(seed), random.Random(seed)
    dtype = choices.choice([torch.float32, torch.bfloat16])
    wholes = [(torch.randn(shape, generator=draw) / 9).to(dtype) for shape in drawn_shapes(seed)]
    layouts = random.Random(layout_seed)
    splits = [drawn_layout(layouts, w, meshes) if meshes else torch.clone for w in wholes]
    params = [nn.Parameter(split(whole)) for split, whole in zip(splits, wholes, strict=True)]
    optimizer = offloadd.AdamW(
        [(f"w{i}", param) for i, param in enumerate(params)],
        lr=1e-4,
        state_format=choices.choice(["fp32", "bf16", "compact"]),
        storage=layouts.choice(["ram", "ram", "nvme"]),
        process_group=dist.group.WORLD if meshes else None,
    )
    if folder.exists():
        optimizer.load(folder)
    for step in steps:
        draw.manual_seed(step)
        for param, split in zip(params, splits, strict=True):
            param.grad = split(torch.randn(param.shape, generator=draw).bfloat16().to(dtype))
        optimizer.step()
    states = states_of(optimizer, params)
    for param, split, master in zip(params, splits, states[::3], strict=True):
        ours, due = param.detach(), split(master.to(dtype))
        assert torch.equal(*(t.to_local() if isinstance(t, DTensor) else t for t in (ours, due)))
    optimizer.save(folder)
    optimizer.close()
    return states


def train_in_two_layouts(_rank, seeds, folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    meshes = [grid, init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 1, 2)), grid["a"]]
    for seed in seeds:
        for turn in (0, 1):
            train_drawn(seed, 2 * seed + turn, meshes, folder / str(seed), [2 * turn, 2 * turn + 1])


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.long)])
def test_a_run_through_drawn_layouts_has_the_bits_of_one_process(seeds, tmp_path):
    succeed(4, train_in_two_layouts, seeds, tmp_path)
    for seed in seeds:
        ours = train_drawn(seed, 0, None, tmp_path / str(seed), [4])
        assert same_bits(ours, train_drawn(seed, 0, None, tmp_path / f"{seed}-whole", range(5)))


def step_columns(rank, folder):
    mesh = init_device_mesh("cpu", (2,))

    def make(placement, **options):
        whole = torch.randn(64, 3000, generator=torch.Generator().manual_seed(0)).bfloat16() / 9
        model = nn.ParameterDict({"w": distribute_tensor(whole, mesh, [placement])})
        options = {"lr": 4e-6, "max_grad_norm": 1.0, "state_format": "compact", **options}
        return model, offloadd.AdamW(model.named_parameters(), **options)

    found = []
    for early in (False, True):
        model, optimizer = make(Shard(1), job=f"columns {early}")
        offloadd.DataParallel(model, optimizer, early_update=early)
        for _ in range(6):
            model["w"].to_local().square().sum().backward()
            time.sleep(0.1)  # The daemon forecasts when it is idle.
            optimizer.step()
        found.append([model["w"].full_tensor(), *states_of(optimizer, model.parameters())])
    assert same_bits(*found)
    assert optimizer.last_step.early > 0
    optimizer.save(folder / "c")
    del optimizer, model
    with pytest.raises(offloadd.ConfigError, match="go through a checkpoint"):
        make(Shard(0), job="columns True", resume=True)
    model, _kept = make(Shard(1), job="columns True", resume=True)
    assert torch.equal(model["w"].full_tensor(), found[0][0])
    return found[0][1]


def test_columns_are_updated_early_resumed_inspected_and_exported(tmp_path, monkeypatch):
    with Daemon() as daemon:
        monkeypatch.setenv("OFFLOADD_ADDRESS", daemon.address)
        master = succeed(2, step_columns, tmp_path)[0]
        shown = daemon.ask("inspect", "columns True", "w", "--slice", "master:1490:4510")
        values = [value for piece in shown["pieces"] for value in piece["values"]]
        assert values == pytest.approx(master.view(-1)[1490:4510].tolist())
        for source in ("columns True", tmp_path / "c"):
            daemon.ctl("export", source, tmp_path / "w.safetensors", "--dtype", "fp32", "--force")
            assert torch.equal(read_safetensors(tmp_path / "w.safetensors")["w"], master)
    assert json.loads((tmp_path / "c/offloadd-manifest.json").read_text())["version"] == 3


def misuse(rank, is_asynchronous):
    mesh = init_device_mesh("cpu", (2,))
    experts = nn.Parameter(distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)]))
    partial = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Partial()]))
    with pytest.raises(offloadd.ConfigError, match=r"'sum' is a DTensor placed as \(Partial"):
        offloadd.AdamW([("experts", experts), ("sum", partial)])

    own = nn.Parameter(torch.full((3,), float(rank)))
    copied = nn.Parameter(distribute_tensor(torch.ones(40), mesh, [Replicate()]))
    named = [("experts", experts), ("own", own), ("copied", copied)]
    optimizer = offloadd.SGD(named, lr=0.5, weight_decay=0.5)
    with pytest.raises(offloadd.ConfigError, match="'own' has other values on other ranks"):
        optimizer.step()
    own.data.zero_()
    with pytest.raises((offloadd.ConfigError, ZeroDivisionError), match="division"):
        optimizer.step(lambda: 1 / rank)

    copied.grad = torch.ones_like(copied) if rank else None
    with pytest.raises(offloadd.ConfigError, match="'copied' is replicated, but only some"):
        optimizer.step()

    # Only the first rank has used its experts and the plain tensor.
    if rank == 0:
        experts.grad, own.grad = torch.ones_like(experts), torch.ones(3)
    copied.grad = DTensor.from_local(torch.ones(40), mesh, [Partial()])
    if is_asynchronous:
        copied.grad = copied.grad.redistribute(placements=[Replicate()], async_op=True)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(math.sqrt(6 + 3 / 4 + 40 * 4))
    assert experts.full_tensor()[:, 0].tolist() == [0.25, 0.25, 0.75, 0.75]
    assert (own.tolist(), copied.to_local().tolist()) == ([-0.25] * 3, [-0.25] * 40)

    optimizer.zero_grad()

    # One rank alone may read its weights, and so may a tensor that was taken earlier.
    offloadd.DataParallel(nn.ParameterList([experts, own, copied]), optimizer)
    with torch.no_grad():
        taken = experts.to_local()
    (experts.to_local().sum() + copied.to_local().sum()).backward()
    optimizer.step()
    assert (is_waiting(experts), is_waiting(copied)) == (False, True)
    assert taken[0, 0] == [-0.3125, 0.0625][rank]
    if rank:
        assert copied.to_local().tolist() == [-0.6875] * 40
    dist.barrier()

    def fail(_gradient):
        raise MemoryError

    optimizer.zero_grad()
    later = experts.to_local() * 1
    later.register_hook(fail if rank else lambda gradient: gradient)
    with contextlib.suppress(MemoryError):
        (later.sum() + copied.to_local().sum()).backward()
    with pytest.raises(offloadd.ConfigError, match="cut short"):
        optimizer.step()
    optimizer.close()


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_gradients_that_differ_between_ranks_are_right_and_misuse_is_named(is_asynchronous):
    succeed(2, misuse, is_asynchronous)


def lose_a_pass(rank):
    mesh = init_device_mesh("cpu", (2,))
    split = nn.Parameter(DTensor.from_local(torch.zeros(2, 3), mesh, [Shard(0)]))
    plain = nn.Parameter(torch.zeros(3))
    optimizer = offloadd.SGD([split, plain], lr=1)
    offloadd.DataParallel(nn.ParameterList([split, plain]), optimizer)

    def fail(_gradient):
        raise MemoryError

    def run_passes(*sizes):
        """The pass of size 0 is cut short on rank 1."""
        for size in sizes:
            later = split.to_local() * 1
            later.register_hook(fail if rank and not size else lambda gradient: gradient)
            with contextlib.suppress(MemoryError):
                (size * (later.sum() + plain.sum())).backward()

    def step_to(value):
        optimizer.step()
        optimizer.zero_grad()
        assert set(split.full_tensor().view(-1).tolist()) == set(plain.tolist()) == {value}

    for clears in (False, True):
        run_passes(1, 0)
        if clears and rank:
            optimizer.zero_grad()
        run_passes(4, 8)
        for _ in range(2):
            with pytest.raises(offloadd.ConfigError, match=r"cut short on rank 1.* 2 to 4 passes"):
                optimizer.step()
        optimizer.zero_grad()
    run_passes(*[(3,), (1, 2)][rank])  # Without a loss, the ranks' passes may differ in number.
    step_to(-3)
    run_passes(*[(), (1, 0)][rank], 1, 2)  # One rank begins its step again by itself.
    step_to(-6)
    optimizer.close()


def test_a_step_is_refused_if_one_rank_has_lost_its_earlier_passes():
    succeed(2, lose_a_pass)


def change_during_a_run(_rank):
    """The DTensors are frozen at first. Evaluations leave FSDP2's gathered weights in place."""
    twin, model = Gated(), Gated()
    own, batches = spread(model, 1, 2, 1)
    theirs = torch.optim.AdamW(twin.parameters(), **SETTINGS)
    for each in (twin, model):
        each.blocks.requires_grad_(False)
    params = list(model.named_parameters())
    optimizer = offloadd.AdamW(params, max_grad_norm=CLIP, average_decay=0.5, **SETTINGS)
    for step in range(5):
        model(model.batch(step, own)).backward()
        optimizer.step()
        optimizer.zero_grad()
        norm = step_twin(twin, theirs, [twin(twin.batch(step, i)) for i in range(batches)])
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
        for whole, block in zip(twin.blocks, model.blocks, strict=True) if step == 1 else ():
            block.reshard()
            whole.requires_grad_(True)
            block.requires_grad_(True)
        if step > 1:
            with optimizer.averaged(), torch.no_grad():
                model(model.batch(9, 0))


def test_unfreezing_and_evaluating_the_average_follow_one_process():
    succeed(2, change_during_a_run)


def train_a_pipeline_stage(_rank):
    twin, model = Gated(), Gated()
    fully_shard(model)
    optimizer = offloadd.AdamW(model.named_parameters())
    offloadd.DataParallel(model, optimizer)
    stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=dist.new_subgroups(1)[0])
    batch = model.batch(0, 0)
    ScheduleGPipe(stage, 2, loss_fn=lambda loss, _: loss).step(
        batch, target=batch, return_outputs=False
    )
    optimizer.step()
    norm = step_twin(twin, torch.optim.SGD(twin.parameters()), [twin(batch)])
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)


def test_a_pipeline_scales_the_gradients_that_fsdp2_reduces_after_its_passes():
    succeed(2, train_a_pipeline_stage)


@pytest.mark.parametrize("way", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_get_state_dict_keeps_the_loss_scale_and_restarts_a_missing_average(way):
    def trained(kind, steps, **settings):
        model = nn.Linear(3, 2)
        optimizer = kind(model.parameters(), **settings)
        for _ in range(steps):
            getattr(optimizer, "scale", torch.clone)(model(torch.ones(3)).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    def move(source, target):
        weights, state = get_state_dict(*source, options=options)
        set_state_dict(*target, model_state_dict=weights, optim_state_dict=state, options=options)
        return target

    options, scale = StateDictOptions(**{way: True}), {"initial": 8, "window": 1}
    source = trained(offloadd.AdamW, 3, loss_scale=scale)
    optimizer = move(source, trained(offloadd.AdamW, 0, loss_scale=scale))[1]
    assert optimizer.scale(torch.ones(())) == source[1].scale(torch.ones(())) > 16
    source = trained(torch.optim.AdamW, 2)
    model, optimizer = move(source, trained(offloadd.AdamW, 0, average_decay=0.5))
    assert torch.equal(optimizer.read(model.weight, "average"), source[0].weight)


def measure_memory(_rank, address):
    found = []
    for layout in ((2, 2, 1), (1, 2, 2), (1, 1, 4)):
        model = Gated(1024, 4096, 10).bfloat16()
        spread(model, *layout)
        optimizer = offloadd.AdamW(model.named_parameters(), address=address)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        (job,) = json.loads(run("offloadctl", "--address", address, "jobs", "--json").stdout)[
            "jobs"
        ]
        used = sum(int(shard["memory_bytes"]) for shard in job["shards"])
        found.append((used, sum(param.numel() for param in model.parameters())))
        dist.barrier()
        optimizer.close()
        dist.barrier()
    return found


@pytest.mark.long
def test_replicas_split_their_state(record_property):
    with Daemon() as daemon:
        for used, parameters in succeed(4, measure_memory, daemon.address)[0]:
            record_property("bytes_for_each_parameter", used / parameters)
            assert 14 < used / parameters < 14.5


def exchange_with_torch(_rank, folder):
    def train(kinds, dtype, flatten, name):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        for turn, kind in enumerate(kinds):
            model = Gated().to(dtype)
            own = spread(model, *[(1, 2, 1), (2, 1, 1)][turn % 2])[0]
            del model.head  # torch's optimizer cannot take it beside the DTensors.
            params = model.parameters() if kind is torch.optim.AdamW else model.named_parameters()
            optimizer = kind(params, **SETTINGS)
            if turn:
                state = dict(
                    zip("mo", get_state_dict(model, optimizer, options=options), strict=True)
                )
                dcp.load(state, checkpoint_id=folder / f"{name}{turn - 1}")
                loaded = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
                set_state_dict(model, optimizer, **loaded, options=options)
            for step in range(2):
                x = torch.randn(4, 7, generator=torch.Generator().manual_seed(step + 9 * own))
                model.blocks(x.to(dtype)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            state = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
            dcp.save(state, checkpoint_id=folder / f"{name}{turn}")
        entries = optimizer.state_dict()["state"].values()
        assert {int(entry["step"]) for entry in entries} == {2 * len(kinds)}
        moments = [entry[key] for entry in entries for key in ("exp_avg", "exp_avg_sq")]
        return [t.full_tensor().float() for t in (*model.parameters(), *moments)]

    theirs, ours = torch.optim.AdamW, offloadd.AdamW
    for dtype, flatten, bound in ((torch.float32, False, 1e-5), (torch.bfloat16, True, 0.05)):
        mixed = train([theirs, ours, theirs], dtype, flatten, f"mixed{flatten}")
        assert largest_error(mixed, train([theirs] * 3, dtype, flatten, f"stock{flatten}")) < bound


def test_torch_distributed_checkpoint_passes_a_run_to_offloadd_and_back(tmp_path):
    succeed(2, exchange_with_torch, tmp_path)


@pytest.mark.long
def test_the_example_learns_with_two_daemons():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    done = subprocess.run([*launch, ROOT / "examples/moe.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", done.stdout)]
    assert losses[-1] < losses[0] / 4
    assert all(f"node{node}.sock" in done.stderr for node in (0, 1))


def test_plan_counts_copies_on_the_gpu_alone(daemon):
    def needs(*flags):
        plan = daemon.ask("plan", "800M", "--sharded", "--ranks=4", "--memory=99G", *flags)
        return plan["ram_bytes"], plan["gpu_bytes"]

    assert needs("--copies=2") == (needs()[0], needs()[1] + 400_000_000)
