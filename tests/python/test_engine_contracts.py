"""What CUDA, NCCL and FSDP2 ask of the engine and of Trainer."""

import types
from unittest import mock

import offloadd
import pytest
import torch
import torch.distributed as dist
import transformers
from forked import Ranks, succeed
from offloadd import hf
from offloadd._engine import pinned_shards
from offloadd._job import returns
from offloadd._ranks import groups
from offloadd.hf import _generators
from torch import nn
from trainers import arguments, counting, gpt2

SGD = {"type": "SGD", "params": {"lr": 1}}


class LooksAlone(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.lm_head.weight.sum()

    on_train_end = on_evaluate = on_save


def record_the_order(rank, how, folder):
    """For each collective on the second communicator, how many the script's had made before."""
    order, gather = [], groups.Ranks._all_gather
    script = dist.group.WORLD._get_backend(torch.device("cpu"))

    def recorded(*arguments):
        order.append(script._get_sequence_number_for_group())
        return gather(*arguments)

    groups.Ranks._all_gather = recorded
    # That thread would free a rank that waits alone, and on NCCL it may not get through.
    mock.patch.object(returns.Returns, "start_helper").start()
    if how == "engine":
        config = {"train_batch_size": 2, "optimizer": SGD}
        engines = [offloadd.initialize(model=nn.Linear(2, 1), config=config)[0] for _ in range(2)]
        for call in ("save_checkpoint", "save_16bit_model", "load_checkpoint"):
            for engine in engines:
                engine.backward(engine(torch.ones(2)))
                engine.step()
            getattr(engines[0], call)(folder)
            engines[rank].module.weight.sum()
    else:
        saves = {"save_strategy": "steps", "save_steps": 2}
        evaluations = {"eval_strategy": "steps", "eval_steps": 3, "use_cpu": True}
        args = arguments(hf, folder, max_steps=5, **saves, **evaluations)
        data = {"train_dataset": counting(16), "eval_dataset": counting(2)}
        hf.Trainer(gpt2(layers=1), args, **data, callbacks=[LooksAlone]).train()
    dist.barrier()
    return order


@pytest.mark.parametrize("how", ["engine", "Trainer"])
def test_all_ranks_use_the_two_communicators_in_one_order(how, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    first, second = Ranks(2, record_the_order, how, tmp_path, timeout=20).results()
    assert isinstance(first, list), first
    assert len(set(first)) > 3
    assert first == second


@pytest.mark.parametrize("saved", ["live", "one", "all"])
def test_a_simulated_gpus_generator_is_restored_however_it_was_saved(tmp_path, saved):
    """A SIMULATION of torch.cuda's generators."""
    trainer = hf.Trainer(gpt2(layers=1), arguments(hf, tmp_path, use_cpu=True))
    state, restored = torch.arange(16, dtype=torch.uint8), []

    def set_state(new, device=0):
        restored.append((new.tolist(), device))

    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1),
        mock.patch.multiple(torch.cuda, get_rng_state=lambda: state, set_rng_state=set_state),
        mock.patch.object(torch.cuda.random, "set_rng_state", set_state),
    ):
        states = _generators.capture(types.SimpleNamespace(device=torch.device("cuda")))
        states |= {"live": {}, "one": {"cuda": state}, "all": {"cuda": [state, state + 1]}}[saved]
        torch.save(states, tmp_path / "rng_state.pth")
        for mode in ("NOT_PARALLEL", "DISTRIBUTED"):  # Plain python, and torchrun with one rank.
            launched = transformers.training_args.ParallelMode[mode]
            with mock.patch.object(type(trainer.args), "parallel_mode", launched):
                trainer._load_rng_state(str(tmp_path))
    assert restored == [(state.tolist(), 0)] * 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ParameterList(torch.ones(size) for size in (4, 6))
        self.shared = nn.Parameter(torch.ones(2))

    def forward(self, x, branch):
        return x * (self.branches[branch].sum() + self.shared.sum())


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Branching()]), Branching()

    def forward(self, branch):
        return self.blocks[0](1, branch) + self.head(2, 1 - branch)


def take_own_branch(rank):
    settings = {"optimizer": SGD, "zero_optimization": {"stage": 3}, "gradient_clipping": 0}
    engine = offloadd.initialize(model=Tower(), config={"train_batch_size": 2, **settings})[0]
    for _ in range(2):
        engine.backward(engine(rank))
        engine.step()
    return [param.full_tensor().unique().item() for param in engine.parameters()]


@pytest.mark.usefixtures("ranks_device")
def test_stage_3_takes_a_parameter_that_only_one_rank_uses():
    assert succeed(2, take_own_branch) == [[-1, 0, 0, -3, -1, -1]] * 2


def train_with_simulated_pinning(_rank):
    """A SIMULATION of CUDA's pinning, and of a copy to the host that ends after its call."""
    pinned, to = {}, torch.Tensor.to
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, _: pinned.update({address: size}) or 0,
        cudaHostUnregister=pinned.pop,
    )

    def late(tensor, *arguments, **named):
        copy = to(tensor, *arguments, **named)
        is_gradient = torch._C._current_graph_task_id() >= 0 and tensor.dim() > 1
        return copy * torch.nan if is_gradient and named.get("non_blocking") else copy

    mock.patch.object(pinned_shards, "helps", return_value=True).start()
    mock.patch.object(torch.cuda, "cudart", return_value=runtime).start()
    mock.patch.object(torch.Tensor, "to", late).start()
    copies = mock.patch.object(torch.Tensor, "pin_memory", autospec=True).start()
    model = nn.Sequential(nn.Linear(80, 80, bias=False), nn.Linear(80, 80, bias=False))
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    config = {"train_batch_size": 2, "optimizer": SGD, "zero_optimization": zero}
    engine = offloadd.initialize(model=model, config=config)[0]
    engine.backward(engine(torch.ones(80)).sum())
    engine.step()
    assert engine.was_step_applied()
    assert not copies.called
    ((address, size),) = pinned.items()
    assert size == 80 * 80 * 4
    assert [p.to_local().data_ptr() - address for p in model.parameters()] == [0, size // 2]


def test_shards_on_the_host_are_pinned_once_and_gradients_have_arrived_when_sent(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    succeed(2, train_with_simulated_pinning)
