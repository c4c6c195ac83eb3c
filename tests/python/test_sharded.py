"""FSDP2's shards, and stage 3."""

import copy

import offloadd
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from daemons import status_bytes, watch_peak
from forked import succeed
from offloadd._engine.launch import own_device
from offloadd._sharding import is_sharded
from reference import STATES, Gpt, Reference, largest_error, same_bits
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

pytestmark = pytest.mark.usefixtures("ranks_device")
SETTINGS = {"lr": 0.01, "eps": 1e-4, "max_grad_norm": 0.5}


def uneven_gpt():
    torch.manual_seed(0)
    model = Gpt(width=10)
    model.blocks[0].norm1 = nn.PReLU()  # One row, so most ranks have none.
    return model.to(own_device())


def sharded(model, **options):
    for part in (*model.blocks, model):
        fully_shard(part, **options)
    return model


def mean_gradients(twin, step):
    batches = [Gpt.batch(step, r, device=own_device()) for r in range(dist.get_world_size())]
    return torch.autograd.grad(sum(map(twin, batches)) / len(batches), list(twin.parameters()))


def states_of(optimizer, model, states=STATES):
    return [optimizer.read(param, state) for param in model.parameters() for state in states]


def follow_the_reference(rank, streams, offloads, folder):
    twin = uneven_gpt()
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offloads else {}
    model = sharded(uneven_gpt(), **options)
    optimizer = offloadd.AdamW(model.named_parameters(), **SETTINGS)
    run = offloadd.DataParallel(model, optimizer, 500) if streams else model
    reference = Reference(twin.parameters(), **SETTINGS)
    for step in range(4):
        for _ in range(2):
            (run(Gpt.batch(step, rank, device=own_device())) / 2).backward()
        assert all(isinstance(p.grad, DTensor) != streams for p in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        norm = reference.step(mean_gradients(twin, step))
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
        for param, master in zip(twin.parameters(), reference.masters, strict=True):
            param.data.copy_(master)
        if step == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    states = states_of(optimizer, model)
    expected = [reference.read(i, s) for i in range(len(reference.masters)) for s in STATES]
    assert largest_error(states, expected) < 1e-4
    optimizer.save(folder)
    return states, min(p.to_local().numel() for p in model.parameters())


def load_sharded(_rank, folder):
    model = sharded(uneven_gpt())
    optimizer = offloadd.AdamW(model.named_parameters())
    optimizer.load(folder)
    states = states_of(optimizer, model)
    assert same_bits([p.full_tensor().cpu() for p in model.parameters()], states[::3])
    return states


@pytest.mark.parametrize(
    ("ranks", "streams", "offloads"), [(1, True, False), (2, False, True), (3, True, False)]
)
def test_shards_follow_the_reference_and_load_by_name_anywhere(tmp_path, ranks, streams, offloads):
    states, fewest = succeed(ranks, follow_the_reference, streams, offloads, tmp_path)[-1]
    assert (fewest == 0) == (ranks > 1)
    assert same_bits(succeed(2, load_sharded, tmp_path)[1], states)
    whole = uneven_gpt()
    optimizer = offloadd.AdamW(whole.named_parameters())
    optimizer.load(tmp_path)
    assert same_bits(states_of(optimizer, whole), states)


def misuse(rank):
    model = uneven_gpt()
    early = offloadd.AdamW(model.parameters())
    sharded(model)(Gpt.batch(rank, device=own_device())).backward()
    with pytest.raises(offloadd.ConfigError, match="after sharding"):
        early.step()
    optimizer = offloadd.AdamW(model.parameters())
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.25).full_tensor()
    optimizer.step()
    assert norm > 0.25 == pytest.approx(optimizer.last_step.grad_norm, rel=1e-4)


def test_misuse_is_named_and_the_stock_clip_works():
    succeed(2, misuse)


class Scaled(nn.Sequential):
    def __init__(self):
        torch.manual_seed(dist.get_rank())
        super().__init__(nn.Linear(6, 7), nn.ReLU(inplace=True), nn.Linear(7, 1))
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (super().forward(x) * self.gain).square().mean()


def train_at(rank, stage, folder):
    model = Scaled()
    theirs = torch.optim.AdamW(model.parameters(), lr=0.1)
    zero = {"stage": stage, "offload_param": {"device": "cpu"}}
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": zero}
    engine, optimizer, _, _ = offloadd.initialize(model=model, optimizer=theirs, config=config)
    assert is_sharded(model.gain) == (stage == 3)
    assert theirs.param_groups[0]["params"][0] is model.gain
    torch.manual_seed(rank)
    for _ in range(6):
        x = torch.randn(2, 3, 6).to(engine.device)
        engine.backward(engine(x))
        with torch.no_grad():
            engine(x)
        assert is_sharded(model.gain) == (stage == 3)
        engine.step()
    engine.save_16bit_model(folder, f"{stage}.bin")
    return [state.flatten() for state in states_of(optimizer, model)]


def test_stage_3_trains_as_stage_2_does_with_a_callers_optimizer(tmp_path):
    two, three = (succeed(2, train_at, stage, tmp_path)[0] for stage in (2, 3))
    assert largest_error(three, two) < 1e-5
    torch.testing.assert_close(torch.load(tmp_path / "3.bin"), torch.load(tmp_path / "2.bin"))


def clamp_and_penalize(rank, stage):
    model = Scaled()
    settings = {"optimizer": {"type": "SGD"}, "zero_optimization": {"stage": stage}}
    engine = offloadd.initialize(model=model, config={"train_batch_size": 2, **settings})[0]
    x = torch.full((1, 6), 1.0 + rank, device=engine.device, requires_grad=True)
    for _ in range(2):
        engine(x)
        with torch.no_grad():
            model.gain.mul_(0.5)
        (slope,) = torch.autograd.grad(loss := engine(x), x, create_graph=True)
        engine.backward(loss + slope.square().sum())
        engine.step()
    return states_of(engine.optimizer, model, ["master"])


def test_stage_3_keeps_a_change_after_a_forward_pass_and_takes_a_gradient_penalty():
    two, three = (succeed(2, clamp_and_penalize, stage)[0] for stage in (2, 3))
    torch.testing.assert_close(three, two)


LLAMA = transformers.LlamaConfig(
    vocab_size=501, hidden_size=512, intermediate_size=1024, num_hidden_layers=8
)


def load_from_meta(_rank, folder):
    def load(config, weights):
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        settings = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
        return offloadd.initialize(model=model, config=settings, weights=weights)[0]

    tiny = copy.deepcopy(LLAMA)
    tiny.num_hidden_layers = 1
    load(tiny, folder)  # Brings in the code.
    before = watch_peak()
    engine = load(LLAMA, folder)
    peak = status_bytes("VmHWM") - before
    deeper = copy.deepcopy(LLAMA)
    deeper.num_hidden_layers += 1
    with pytest.raises(offloadd.ConfigError, match=r"lacks 'model\.layers\.8"):
        load(deeper, folder)
    with pytest.raises(offloadd.ConfigError, match="weights="):
        load(tiny, None)
    with torch.no_grad():
        return peak, engine(torch.arange(9, device=engine.device)[None]).logits.cpu()


def test_loading_on_two_ranks_never_holds_the_whole_model(tmp_path, record_property):
    whole = transformers.LlamaForCausalLM(LLAMA).eval()
    # The files leave out the base model's prefix, as GPT-2's do.
    state = {name.removeprefix("model."): w for name, w in whole.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    size = sum(param.nbytes for param in whole.parameters())
    for peak, logits in succeed(2, load_from_meta, tmp_path):
        record_property("peak_over_model", peak / size)
        assert peak < 0.6 * size
        assert torch.allclose(logits, whole(torch.arange(9)[None]).logits, atol=1e-4)


def step_on_the_host(rank):
    group = dist.new_group(backend="cuda:nccl" if torch.cuda.is_available() else "cuda:gloo")
    param = nn.Parameter(torch.zeros(100))
    optimizer = offloadd.AdamW([param], process_group=group)
    param.grad = torch.full((100,), 1.0 + rank)
    optimizer.step()
    return optimizer.last_step.grad_norm


def test_weights_on_the_host_need_no_cpu_backend_in_their_group():
    assert succeed(2, step_on_the_host) == [15, 15]
