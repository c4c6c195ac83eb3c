"""At stage 3 a script gets PyTorch's result, or an error on every rank that says what to do."""

import copy
import gc
import io
import weakref

import offloadd
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from forked import succeed
from offloadd import _sharding
from offloadd._sharding import GatheredParameters, ZeroParamStatus
from torch import nn
from twins import Offloaded, compare, random

SCENARIOS = {}


def scenario(ranks=2):
    return lambda function: SCENARIOS.setdefault(function, ranks) and function


def layers():
    return nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 2))


def squares(model, step, rank):
    return (model(random(4, 8, key=(step, rank))) - 1).square().mean()


def training(loss_of, steps=3):
    return lambda run: [run.train(loss_of, step) for step in range(steps)]


def refused(words):
    return pytest.raises(offloadd.ConfigError, match=words)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, routes):
        out = torch.zeros_like(x)
        for number in routes.unique().tolist():
            out[routes == number] = self.choices[number](x[routes == number])
        return out


@scenario()
def routed_experts_train_with_and_without_a_leaf():
    def loss_of(model, step, rank):
        routes = torch.tensor([0, 1, 0, 1]) + 2 * rank  # No rank uses the last, so it never decays.
        return (model(random(4, 8, key=(step, rank)), routes) - 1).square().mean()

    def script(run):
        if run.stage:
            units.append(len({_sharding.shard_of(p).unit for p in run.model.parameters()}))
        return training(loss_of)(run)

    def marked():
        _sharding.mark_leaf(model := Mixture())
        return model

    units = []
    compare(Mixture, script)
    compare(Mixture, script, zero={"leaf_module": {"classes": ["Mixture"]}})
    compare(marked, script)
    assert units == [5, 1, 1]


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 8))
        self.text = layers()

    def forward(self, words, image):
        return self.text(words if image is None else words + self.vision(image))


@scenario(3)
def a_tower_that_some_ranks_skip_trains():
    def loss_of(model, step, rank):
        image = None if rank == step else random(4, 24, key=(step, rank, 0))
        return (model(random(4, 8, key=(step, rank)), image) - 1).square().mean()

    compare(TwoTowers, training(loss_of, 4))


@scenario()
def rows_need_not_divide():
    for inputs, outputs in [(8, 1), (1024, 2049)]:

        def loss_of(model, step, rank, inputs=inputs):
            return (model(random(4, inputs, key=(step, rank))) - 1).square().mean()

        zero = {"reduce_bucket_size": 2**20}
        compare(lambda: nn.Linear(inputs, outputs), training(loss_of, 2), zero=zero)  # noqa: B023


@scenario()
def hooks_attributes_and_references_stay():
    def make():
        model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 2))
        model.kept = [weight := model[0].weight]
        weight.register_hook(lambda gradient: gradient * (torch.arange(16) >= 12)[:, None])
        weight.label = "new rows"
        return model

    def loss_of(model, step, rank):
        return (model(torch.arange(16)) - random(16, 2, key=(step, rank))).square().mean()

    def script(run):
        (weight,) = run.model.kept
        assert weight is run.model[0].weight
        assert (weight.label, type(run.model)) == ("new rows", nn.Sequential)
        seen = training(loss_of)(run)
        assert not run.moment(weight, "exp_avg")[:12].any()
        return seen, weight * 1

    compare(make, script)


@scenario()
def a_gathered_write_reaches_every_shard_and_the_master():
    def script(run):
        seen, first = training(squares, 2)(run), run.model[0].weight
        with run.gathered(run.model.parameters()):
            seen.append([param.data.clone() for param in run.model.parameters()])
            assert not run.stage or first.ds_status == ZeroParamStatus.AVAILABLE
            if dist.get_rank() == 0:  # It needs no other rank now.
                seen.append(run.model(torch.ones(8)).detach())
            dist.barrier()
        assert not run.stage or first.ds_status == ZeroParamStatus.NOT_AVAILABLE
        with run.gathered(first, modifier_rank=1):
            if run.is_writer(1):
                first.data.copy_(random(5, 8, key=0))
                run.model[2].bias.data.add_(1)  # The block does not name this one.
        if run.stage:
            assert torch.equal(run.optimizer.read(first, "master"), random(5, 8, key=0))
        return seen, training(squares, 2)(run)

    compare(layers, script)


@scenario()
def copies_compute_what_they_do_in_pytorch():
    def script(run):
        plain, seen = layers(), training(squares, 1)(run)
        snapshot, average = copy.deepcopy(run.model), copy.deepcopy(run.model)
        assert _sharding.is_sharded(snapshot[0].weight) == bool(run.stage)
        for step in (1, 2):
            run.train(squares, step)
            for kept in (plain, average):
                for mean, param in zip(kept.parameters(), run.model.parameters(), strict=True):
                    mean.data.mul_(0.5).add_(param.data, alpha=0.5)
        torch.save(run.model, file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with torch.no_grad():
            return seen, [kept(torch.ones(8)) for kept in (plain, snapshot, average, stored)]

    compare(layers, script)


@scenario()
def a_reference_model_is_sharded_and_cast_like_the_policy():
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    optimizer = {"optimizer": {"type": "AdamW"}}
    policy = offloadd.initialize(model=layers(), config=config | optimizer)[0]
    reference = offloadd.initialize(model=copy.deepcopy(policy.module), config=config)[0]
    x = torch.ones(8, dtype=torch.bfloat16)
    before = policy(x)
    assert torch.equal(before, reference(x))
    policy.backward(before.sum())
    policy.step()
    assert torch.equal(reference(x), before)
    assert not torch.equal(policy(x), before)
    assert reference.module[0].weight.to_local().shape == (3 - dist.get_rank(), 8)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def next_tokens(model, step, rank):
    ids = (random(4, 8, key=(step, rank)).abs() * 1000).long() % 32
    return model(input_ids=ids, labels=ids).loss


def merge_and_save(rank, folder):
    def make():
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(), lora)

    def script(run):
        training(next_tokens, 2)(run)
        tokens = run.model.generate(torch.ones(1, 2).long(), max_new_tokens=2 + 3 * rank)
        dist.barrier()
        run.model.merge_and_unload().save_pretrained(folder / f"{run.stage}")
        dist.barrier()
        return tokens, safetensors.torch.load_file(folder / f"{run.stage}/model.safetensors")

    compare(make, script)


def test_lora_generates_different_lengths_merges_and_saves(tmp_path):
    succeed(2, merge_and_save, tmp_path)


@scenario()
def what_one_rank_does_alone_is_an_error_and_training_goes_on():
    run, rank = Offloaded(layers()), dist.get_rank()
    weight = run.model[0].weight
    if rank == 0:
        with refused(r"uses '0.weight'.*barrier.*GatheredParameters"):
            weight.sum()
    dist.barrier()
    run.train(squares, 0)
    before = weight.full_tensor()
    with refused(r"rank 1 changes or copies weights.*modifier_rank"):
        weight.data.mul_(2) if rank else run.train(squares, 1)
    assert torch.equal(weight, before)
    weight.data.mul_(rank)
    with refused("changed or copied weights differently"):
        run.train(squares, 1)
    with GatheredParameters(weight):
        weight.data.fill_(rank)
    with refused("changed or copied weights differently"):
        run.train(squares, 1)
    loss = squares(run.engine, 0, rank)
    with refused(r"rank 0 has the gradients of '2' \(Linear\); rank 1 calls a save"):
        run.engine.save_16bit_model("nowhere") if rank else run.backward(loss)
    with refused("inside GatheredParameters"), GatheredParameters(weight):
        run.train(squares, 2)
    with refused("cannot change its shape"):
        weight.data = torch.ones(3)
    run.train(squares, 3)
    assert run.engine.global_steps == 2


@scenario(3)
def a_late_weight_can_join_while_one_rank_reads_and_others_have_none_of_it():
    def make():
        model = nn.Sequential(layers(), nn.Linear(2, 1))
        model[1].bias.requires_grad_(False)
        return model

    def script(run):
        seen = [run.model[1].weight.sum().detach()] if dist.get_rank() == 0 else []
        run.model.requires_grad_(True)
        return seen, training(squares, 2)(run)

    compare(make, script)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, tensor: 2 * tensor)


@scenario()
def views_and_writes_that_torch_does_not_count_follow_the_weight():
    def script(run):
        first, copied = run.model[0].weight, copy.deepcopy(run.model)
        nn.init.zeros_(first[-2:])
        with run.gathered(first):
            first.data.numpy()[0] = 1
        row, average = first[0], torch.optim.swa_utils.AveragedModel(run.model)
        for step in range(2):
            run.train(lambda *place: squares(*place) + Doubled.apply(first.T).square().sum(), step)
            average.update_parameters(run.model)
        squares(copied, 0, 0).backward()
        torch.optim.AdamW(copied.parameters(), fused=True).step()
        return row.detach().clone(), average(torch.ones(8)), copied(torch.ones(8))

    compare(layers, script)


@scenario()
def what_cannot_get_a_weights_values_says_so():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight.data = model[0].weight.data
        return model

    with refused("share memory"):
        Offloaded(tied())
    run, other = Offloaded(layers()), nn.Linear(8, 5)
    other.weight.data = (weight := run.model[0].weight).data
    for read in (lambda: torch.tensor(weight), lambda: other(torch.ones(8))):
        with pytest.raises(RuntimeError, match="full_tensor"):
            read()
    with refused("use stage 2"):
        torch.vmap(run.model)(torch.ones(2, 8))


@scenario()
def asking_autograd_for_a_gradient_is_no_pass():
    def script(run):
        loss = squares(run.model, 9, dist.get_rank())
        return torch.autograd.grad(loss, run.model[0].weight), training(squares, 1)(run)

    for stage in (2, 3):
        compare(layers, script, stage=stage, passes=2)


@scenario()
def a_backward_pass_that_fails_on_one_rank_is_dropped_on_all():
    def fail(_):
        raise ValueError("only here")

    def script(run):
        if run.stage:
            hidden = run.model[0](torch.ones(8))
            if dist.get_rank():
                hidden.register_hook(fail)
            with pytest.raises(ValueError, match=r"only here|cut short"):
                run.backward(run.model[2](hidden).sum())
        return training(squares)(run)

    compare(layers, script)


@scenario()
def parameters_can_be_sharded_and_used_before_initialize():
    def make():
        model = layers()
        model[2].weight.data = model[2].weight.data.T.contiguous()
        if not made:
            for param in model.parameters():
                _sharding.shard_parameter(param)
        made.append(model)
        nn.init.orthogonal_(model[0].weight)
        model[2].weight.data = model[2].weight.data.T
        model[2].weight.data[:1] = model[0].weight.data[:1, :5]
        model[2].bias = nn.Parameter(model[0].bias.data[:2])
        model[2].bias.data = model[2].bias.data.clone()
        nn.utils.parametrizations.weight_norm(model[0])
        return model

    for stage in (2, 3):
        made = []
        compare(make, training(squares), stage=stage)
    _sharding.shard_parameter(param := nn.Parameter(torch.ones(4)))
    rows = weakref.ref(_sharding.shard_of(param))
    del param
    assert rows() is None


@scenario()
def no_whole_weight_outlives_its_block():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
    run, memories, alive = Offloaded(model), [], []

    def watch(module, *_):
        shard = _sharding.shard_of(module.weight)
        hold = shard.hold

        def noting(whole=None):
            if whole is not None:
                memories.append(
                    torch.multiprocessing.reductions.StorageWeakRef(whole.untyped_storage())
                )
            alive.append(sum(not memory.expired() for memory in memories))
            hold(whole)

        shard.hold = noting

    for layer in model:
        watch(layer)
    gc.disable()
    for step in range(2):
        run.train(squares, step)
    gc.enable()
    assert len(memories) == 2 * (8 + 7)  # The first layer's weight is not needed in backward.
    assert max(alive) <= 2
    assert all(memory.expired() for memory in memories)


@scenario(1)
def a_compiled_model_trains():
    def script(run):
        run.model.compile(backend="aot_eager")
        return training(squares, 2)(run)

    compare(lambda: nn.Sequential(nn.Sequential(layers(), nn.Tanh()), nn.Linear(2, 9)), script)


def play(_rank, function):
    function()


@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_stage_3(function, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    succeed(SCENARIOS[function], play, function)


def edit_rows_before_backward(_rank, reuse_distance):
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": reuse_distance},
    }
    engine, optimizer, _, _ = offloadd.initialize(model=layers(), config=config)
    loss = squares(engine, 0, 0)
    engine.module[2].weight.to_local().mul_(3)
    engine.backward(loss)
    engine.step()
    return optimizer.last_step.grad_norm


def test_a_weight_that_is_kept_for_backward_follows_a_write_to_its_rows():
    assert succeed(1, edit_rows_before_backward, 1e9) == succeed(1, edit_rows_before_backward, 0)
