"""Models that are sharded while they are built or loaded, beside the same models loaded whole."""

import copy
import dataclasses
import functools
import importlib.util
import os
import sys
import traceback

import architectures
import offloadd
import offloadd.hf
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import (
    CONFIG,
    Reference,
    expect_same_step,
    expect_same_weights,
    weights_of,
)
from forked import succeed
from loaders import STAGE_3, deepspeed_mode, on_meta, prepare_rank, under_init
from tiny_models import ARCHITECTURES, WORDS, scored_text
from torch import nn
from trainers import arguments, counting, logged

LLAMA, TIED, BERT, MOE = (ARCHITECTURES[n] for n in ("llama", "qwen3", "bert", "qwen3_moe"))
SCORER = dataclasses.replace(LLAMA, head="SequenceClassification", make_batch=scored_text)
CASES = {}  # All run on one pair of ranks, which would take seconds to start for each.


def case(function):
    CASES[function.__name__] = function
    return function


def is_sharded(param):
    return hasattr(param, "ds_id")


def expect_like_whole(way, architecture, folder, script=lambda model: model, **options):
    """Each rank has its own seed. The reference has the first rank's, whose values must win."""

    def make(seed):
        torch.manual_seed(seed)
        return script(architecture.loader.from_pretrained(path, **options))

    path = folder / architecture.model_type
    stock = make(0)
    if way == "stand-in":
        with deepspeed_mode():
            model = make(dist.get_rank())
    else:
        torch.manual_seed(dist.get_rank())
        model = script(under_init(architecture.loader, path, **options))
    is_loaded_whole = way == "stand-in" and "quantization_config" in options
    assert is_loaded_whole or any(map(is_sharded, model.parameters()))
    expect_same_training(architecture, model, stock)


def expect_same_training(architecture, model, stock, config=CONFIG):
    engine = offloadd.initialize(model=model.train(), config=config)[0]
    reference = Reference(architecture, stock, engine.device)
    expect_same_weights("at the start", weights_of(model), weights_of(stock), 1e-6)
    for step in range(2):
        expect_same_step(engine, reference, step)
    expect_same_weights("trained", weights_of(model), weights_of(stock), 1e-5)
    engine.destroy()


def resized(size, **options):
    def script(model):
        model.resize_token_embeddings(size, **options)
        return model

    return script


def with_lora(**options):
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


@torch.no_grad()
def edited(model):
    first, second = (layer.mlp for layer in model.model.layers)
    nn.init.orthogonal_(first.up_proj.weight)
    first.down_proj.weight.data.normal_(std=0.1)
    first.gate_proj.weight[3:40] *= 2
    second.gate_proj.weight.data = first.gate_proj.weight.data.clone()
    second.up_proj.weight = nn.Parameter(second.up_proj.weight.flip(0))
    model.get_input_embeddings().weight.data[-1] = model.get_input_embeddings().weight.mean(0)
    model.lm_head = nn.Linear(32, WORDS)
    return model


def frozen_and_checkpointed(model):
    model.model.layers[0].requires_grad_(False)
    model.gradient_checkpointing_enable()
    return model


SCRIPTS = {
    "a_new_head": (SCORER, lambda model: model, {"num_labels": 1}),
    "more_words": (LLAMA, resized(70, pad_to_multiple_of=8), {}),
    "more_tied_words": (TIED, resized(71, mean_resizing=False), {}),
    # With mean_resizing, transformers itself fills a tied head's new biases in another way when it
    # takes DeepSpeed to be in use.
    "more_words_with_a_bias": (BERT, resized(70, mean_resizing=False), {}),
    "fewer_words": (TIED, resized(64), {}),
    "lora": (LLAMA, with_lora(target_modules="all-linear", modules_to_save=["lm_head"]), {}),
    "dora": (LLAMA, with_lora(use_dora=True), {}),
    "pissa": (LLAMA, with_lora(init_lora_weights="pissa"), {}),
    "edited_weights": (LLAMA, edited, {}),
    "a_cast": (LLAMA, lambda model: model.to(torch.bfloat16).float(), {}),
    "a_copy": (TIED, copy.deepcopy, {}),
    "frozen_and_checkpointed": (MOE, frozen_and_checkpointed, {}),
}
for way in ("init", "stand-in"):
    for name, (architecture, script, options) in SCRIPTS.items():
        CASES[f"{name}-{way}"] = functools.partial(
            expect_like_whole, way, architecture, script=script, **options
        )


@case
def missing_and_mismatched_weights_start_as_in_a_whole_model(folder):
    options = {"num_hidden_layers": 3, "vocab_size": 80, "ignore_mismatched_sizes": True}
    expect_like_whole("init", LLAMA, folder, **options)


@case
def from_config_through_the_stand_in_initializes_every_weight(folder):
    """GPT-2's blocks scale weights of their grandchildren, which transformers has not gathered."""
    config = ARCHITECTURES["gpt2"].config()
    with deepspeed_mode():
        model = transformers.AutoModelForCausalLM.from_config(config)
    stock = transformers.AutoModelForCausalLM.from_config(config)
    assert all(map(is_sharded, model.parameters()))
    assert model.lm_head.weight is model.transformer.wte.weight
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.2), name
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.005), name


class Network(nn.Module):
    """It initializes weights late, and through another tensor on the same memory."""

    def __init__(self, watch=lambda _: None):
        super().__init__()
        table = torch.empty(7, 4)
        self.table = nn.Parameter(table)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.layers = nn.Sequential()
        for _ in range(4):
            self.layers.append(nn.Linear(4, 4))
            watch(self)
        self.layers[3].weight = self.layers[0].weight
        table.normal_()
        nn.init.xavier_normal_(self.layers[1].weight)


@case
def constructors_leave_one_module_whole_at_a_time(folder):
    def watch(network):
        assert all(map(is_sharded, network.layers[:-1].parameters()))

    torch.manual_seed(0)
    stock = Network()
    torch.manual_seed(dist.get_rank())
    with offloadd.zero.Init(config_dict_or_path=STAGE_3 | {"bf16": {"enabled": "auto"}}):
        model = Network(watch)
    assert [p.ds_shape for p in model.parameters()] == [p.shape for p in stock.parameters()]
    assert model.table.ds_tensor.numel() <= 16
    expect_same_weights("built", weights_of(model), weights_of(stock), 0)
    assert not is_sharded(nn.Linear(2, 2).weight)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


@case
def init_takes_deepspeeds_arguments(folder):
    zero = offloadd.zero
    with zero.Init(enabled=False):
        layer = nn.Linear(3, 3)
    assert not is_sharded(layer.weight)
    zero.Init(module=layer, dtype=torch.float16)
    assert (is_sharded(layer.weight), layer.weight.dtype) == (True, torch.float16)
    make = zero.Init(config=STAGE_3 | {"bf16": {"enabled": True}}, remote_device="cpu")(Network)
    assert {p.dtype for p in make().parameters()} == {torch.bfloat16}
    with zero.Init(), torch.device("meta"):
        assert Network().table.is_meta
    with zero.Init():
        layer = nn.Linear(3, 3)
        with zero.GatheredParameters(layer.parameters(), modifier_rank=1):
            nn.init.constant_(layer.weight, dist.get_rank())
    assert layer.weight.sum().item() == 9
    for wrong in ({"module": STAGE_3}, {"zero_quantized_weights": True}, {"remote_device": "ssd"}):
        with pytest.raises(offloadd.ConfigError):
            zero.Init(**wrong)
    with pytest.raises(KeyError), zero.Init():
        raise KeyError
    assert not any(map(is_sharded, Network().parameters()))


@case
def an_engine_of_any_stage_can_be_made_inside_init(folder):
    for stage in (2, 3):
        stock = LLAMA.loader.from_pretrained(folder / "llama")
        with offloadd.zero.Init():
            model = LLAMA.loader.from_pretrained(folder / "llama")
            config = CONFIG | {"zero_optimization": {"stage": stage}}
            expect_same_training(LLAMA, model, stock, config)


@case
def ranks_that_load_different_files_are_refused(folder):
    model = LLAMA.loader.from_pretrained(folder / "llama")
    model.lm_head.weight.data += dist.get_rank()
    own = folder / f"rank-{dist.get_rank()}"
    model.config.save_pretrained(own)
    torch.save(model.state_dict(), own / "pytorch_model.bin")
    with pytest.raises(offloadd.ConfigError, match="different weights"):
        under_init(LLAMA.loader, own)


@case
def trainer_takes_a_model_that_was_loaded_after_its_arguments(folder):
    def train(load_first, **how):
        load = functools.partial(MOE.loader.from_pretrained, folder / "qwen3_moe")
        model = load() if load_first else None
        settings = {"deepspeed": {"zero_optimization": {"stage": 3}}, "max_steps": 2}
        args = arguments(offloadd.hf, folder / "trainer", learning_rate=0.01, **settings)
        teacher = load()
        assert all(map(is_sharded, teacher.parameters()))
        if how.get("late"):
            trainer = offloadd.hf.Trainer(None, args, None, counting(32), model_init=lambda: load())
        else:
            trainer = offloadd.hf.Trainer(model or load(), args, None, counting(32))
        assert all(is_sharded(p) != load_first for p in trainer.model.parameters())
        assert not any(map(is_sharded, [*teacher.parameters(), *load().parameters()]))
        expect_same_weights("teacher", weights_of(teacher), weights_of(load()), 0)
        trainer.train()
        return logged(trainer, "loss") + logged(trainer, "grad_norm")

    assert train(True) == train(False) == train(False, late=True)


@case
def a_meta_model_takes_experts_that_the_files_hold_apart(folder):
    for stage in (2, 3):
        model = on_meta(MOE.loader, folder / "qwen3_moe")
        stock = MOE.loader.from_pretrained(folder / "qwen3_moe")
        expect_same_training(MOE, model, stock, CONFIG | {"zero_optimization": {"stage": stage}})


def run_cases(rank, folder):
    prepare_rank()
    for architecture in (LLAMA, TIED, BERT, MOE) if rank == 0 else ():
        architecture.save(folder / architecture.model_type)
    failures = {}
    for name, function in CASES.items():
        dist.barrier()
        try:
            function(folder)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory, daemon):
    return succeed(2, run_cases, tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("name", CASES)
def test_loading(failures, name):
    for each in failures:
        assert not each[name], each[name]


def train_qlora(rank, folder):
    def script(model):
        return with_lora(target_modules="all-linear")(peft.prepare_model_for_kbit_training(model))

    prepare_rank()
    with pytest.MonkeyPatch.context() as patch:  # It would ask the model hub for a faster kernel.
        patch.setitem(sys.modules, "kernels", None)
        import bitsandbytes  # noqa: F401
    if rank == 0:
        LLAMA.save(folder / "llama")
    dist.barrier()
    for storage in ("uint8", "bfloat16"):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": storage}
        quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
        expect_like_whole("init", LLAMA, folder, script, quantization_config=quantized)
        expect_like_whole("stand-in", LLAMA, folder, script, quantization_config=quantized)


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_qlora_trains_on_a_4_bit_base_as_in_pytorch(tmp_path):
    succeed(2, train_qlora, tmp_path)


@pytest.mark.usefixtures("ranks_device")
def test_a_sample_of_architectures_matches_pytorch():
    assert architectures.sweep(["qwen3_moe", "switch_transformers", "llava"]) == []
