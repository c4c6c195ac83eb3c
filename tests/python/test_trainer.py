"""offloadd.hf"""

import gc

import offloadd
import peft
import pytest
import torch
import transformers
from forked import succeed
from offloadd import hf
from reference import largest, same_bits
from trainers import arguments, counting, gpt2, logged

pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")
AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}
AUTO_ADAM = {
    "type": "AdamW",
    "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
}
RUN = {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 0.01, "warmup_steps": 2}


def make(folder, library=hf, model=None, given=None, **settings):
    args = arguments(library, folder, **{**RUN, **settings})
    data = {"train_dataset": counting(21), "eval_dataset": counting(4)}
    return library.Trainer(model or gpt2(), args, **data, **(given or {}))


def weights_of(trainer):
    return [param.detach().cpu() for param in trainer.model.parameters()]


def curves(_rank, library, folder, settings):
    library = hf if library == "offloadd" else transformers
    cpu = not torch.cuda.is_available()
    trainer = make(folder, library, use_cpu=cpu, **settings)
    trainer.train()
    found = {name: logged(trainer, name) for name in ("loss", "grad_norm", "learning_rate")}
    return found | {"eval": [trainer.evaluate()["eval_loss"]]}


@pytest.mark.parametrize(
    ("ranks", "config", "settings"),
    [
        (1, {**AUTO, "optimizer": AUTO_ADAM}, {"max_steps": 30, "adam_beta2": 0.9}),
        (1, None, {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 20}),
        (2, None, {"weight_decay": 0.5}),
        (2, {"zero_optimization": {"stage": 3}}, {"label_smoothing_factor": 0.1}),
    ],
)
def test_it_tracks_the_stock_trainer(tmp_path, ranks, config, settings):
    settings = {"gradient_accumulation_steps": 2, "adam_epsilon": 1e-4, **settings}
    stock = succeed(ranks, curves, "transformers", tmp_path, settings)[0]
    ours = succeed(ranks, curves, "offloadd", tmp_path, {**settings, "deepspeed": config})[0]
    assert stock["loss"][-1] < stock["loss"][0]
    for name, values in stock.items():
        assert ours[name] == pytest.approx(values, rel=1e-3), name


def test_auto_fills_a_schedule_and_the_log_says_what_wins(tmp_path, caplog):
    names = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = {
        "train_batch_size": 6,
        "optimizer": {"type": "Lion", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(names, "auto")},
    }
    trainer = make(tmp_path, deepspeed=config, optim="adafactor", lr_scheduler_type="cosine")
    trainer.train()
    assert isinstance(trainer.optimizer, offloadd.Lion)
    assert trainer.args.gradient_accumulation_steps == 3
    assert logged(trainer, "learning_rate") == pytest.approx([0, 0, 0.01, 0.01, 0.0075, 0.005])
    assert "optimizer, Lion, is used, and not the arguments' optim='adafactor'" in caplog.text
    assert "not lr_scheduler_type='cosine'" in caplog.text


def test_clashes_are_refused_together_and_a_replaced_default_is_named(tmp_path, caplog):
    make(tmp_path, deepspeed={"gradient_clipping": 2}, max_grad_norm=1.0)
    assert "gradient_clipping is 2.0, but max_grad_norm is 1.0" in caplog.text
    config = {"gradient_clipping": 2, "optimizer": {"type": "Adam", "params": {"lr": 0.5}}}
    with pytest.raises(offloadd.ConfigError, match=r"max_grad_norm is 3; .*learning_rate is 0\.01"):
        make(tmp_path, deepspeed=config, max_grad_norm=3)
    with pytest.raises(offloadd.ConfigError, match="Adafactor has no counterpart"):
        make(tmp_path, optim="adafactor").train()


def test_it_goes_on_from_the_stock_trainers_checkpoint(tmp_path):
    cpu = not torch.cuda.is_available()
    settings = {"save_strategy": "steps", "save_steps": 3, "use_cpu": cpu, "adam_epsilon": 1e-4}
    stock = make(tmp_path, transformers, **settings)
    stock.train()
    ours = make(tmp_path, **settings)
    ours.train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(weights_of(ours), weights_of(stock))
    with pytest.raises(offloadd.ConfigError, match='remove the "optimizer" section'):
        make(tmp_path, deepspeed={"optimizer": AUTO_ADAM}).train(str(tmp_path / "checkpoint-3"))


def adapted(kind):
    lora = {"task_type": "CAUSAL_LM", "fan_in_fan_out": True, "use_dora": kind == "dora"}
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(gpt2(), prompt if kind == "prompt" else peft.LoraConfig(**lora))
    if kind == "two":
        model.add_adapter("ref", peft.LoraConfig(**lora, init_lora_weights=False))
    return model


@pytest.mark.parametrize("kind", ["dora", "prompt", "two"])
def test_adapters_go_on_from_their_own_files(tmp_path, kind):
    cpu = not torch.cuda.is_available()
    settings = {"save_strategy": "steps", "save_steps": 3, "use_cpu": cpu, "adam_epsilon": 1e-4}
    stock = make(tmp_path, transformers, adapted(kind), **settings)
    stock.train()
    if kind == "two":  # As DeepSpeed writes it: without the empty group of biases.
        saved = torch.load(path := tmp_path / "checkpoint-3/scheduler.pt")
        torch.save({k: v[:1] if isinstance(v, list) else v for k, v in saved.items()}, path)
    model = adapted(kind)
    for name, param in model.named_parameters():
        if ".ref." in name:
            param.data.zero_()
    ours = make(tmp_path, hf, model, **settings)
    ours.train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(weights_of(ours), weights_of(stock))


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_a_named_job_resumes_at_its_last_step_without_a_checkpoint(tmp_path):
    calm = make(tmp_path, model=gpt2(dropout=0.1), bf16=True)
    calm.train()
    settings = {"deepspeed": {"offloadd": {"job": "trainer", "resume": True}}, "bf16": True}
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, hf, gpt2(dropout=0.1), {"callbacks": [Killer]}, **settings).train()
    gc.collect()
    second = make(tmp_path, model=gpt2(dropout=0.1), **settings)
    second.train()
    assert logged(second, "loss") == logged(calm, "loss")[3:]
    assert same_bits(weights_of(second), weights_of(calm))
    second.optimizer.close()


def tune_lora(_rank, folder, stage, resume):
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    steps = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    config = {"zero_optimization": {"stage": stage}}
    trainer = make(
        folder, hf, model, deepspeed=config, load_best_model_at_end=True, bf16=True, **steps
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume and str(folder / "checkpoint-3"))
    trainer.save_model(str(folder / f"final-{resume}"))
    return before, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 3)])
def test_peft_trains_saves_and_resumes(tmp_path, ranks, stage):
    before, after = succeed(ranks, tune_lora, tmp_path, stage, False)[0]
    assert succeed(ranks, tune_lora, tmp_path, stage, True)[0] == (before, after)
    tuned = peft.PeftModel.from_pretrained(gpt2(), tmp_path / "final-True")
    assert after < before
    stock = make(tmp_path, transformers, tuned, use_cpu=not torch.cuda.is_available())
    assert stock.evaluate()["eval_loss"] == pytest.approx(after, abs=(before - after) / 4)


def test_arguments_that_change_after_the_trainer_is_made_are_used(tmp_path):
    args = arguments(hf, tmp_path, **RUN, deepspeed={**AUTO, "optimizer": AUTO_ADAM})
    trainer = hf.Trainer(None, args, model_init=lambda: gpt2(), train_dataset=counting(21))
    for rate in (1e-2, 1e-5):
        args.learning_rate = args.max_grad_norm = rate
        trainer.train()
        assert largest(logged(trainer, "learning_rate")) == trainer.optimizer.max_grad_norm == rate


def test_a_second_run_has_the_first_ones_rates_and_may_have_a_new_optimizer(tmp_path):
    params = dict.fromkeys(("warmup_num_steps", "total_num_steps"), "auto")
    config = {"optimizer": AUTO_ADAM, "scheduler": {"type": "WarmupCosineLR", "params": params}}
    trainer, runs = make(tmp_path, deepspeed=config), []
    for change in ({}, {}, {"optimizer": None}, {"optimizer": torch.optim.SGD}):
        for name, kind in change.items():
            setattr(trainer, name, kind and kind(trainer.model.parameters(), 0.01))
        trainer.train()
        runs.append(logged(trainer, "learning_rate"))
    assert runs == [runs[0]] * 4
    assert isinstance(trainer.optimizer, offloadd.SGD)
    params["warmup_num_steps"] = 500
    with pytest.raises(offloadd.ConfigError, match="is 500, but warmup_steps gives 2"):
        make(tmp_path, deepspeed=config).train()


def test_a_scripts_own_optimizer_and_scheduler_win(tmp_path, caplog):
    class Own(hf.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.25)

        def create_scheduler(self, _steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)

    config = {"optimizer": AUTO_ADAM, "scheduler": {"type": "WarmupLR"}}
    trainer = Own(gpt2(), arguments(hf, tmp_path, **RUN, deepspeed=config), None, counting(21))
    trainer.train()
    assert isinstance(trainer.optimizer, offloadd.SGD)
    assert logged(trainer, "learning_rate") == [0.25] * 6
    assert "the script's SGD is used" in caplog.text


def two_phases(_rank, folder, stage):
    model, config = gpt2(), {"zero_optimization": {"stage": stage}}
    first = make(folder, hf, model, deepspeed=config, adam_epsilon=1e-4)
    first.train()
    first.evaluate()
    model.transformer.wpe.requires_grad_(False)
    with torch.no_grad():
        model.transformer.ln_f.weight.fill_(2)

    class Chunked(hf.Trainer):
        def compute_loss(self, _model, inputs, **_):
            hidden = model.transformer(inputs["input_ids"]).last_hidden_state
            return sum(model.lm_head(part).square().mean() for part in hidden.chunk(2, 1))

    second = Chunked(model, first.args, None, counting(21))
    second.train()
    with pytest.raises(offloadd.ConfigError, match="frozen"):
        second.optimizer.read(model.transformer.wpe.weight, "master")
    return logged(second, "loss") + logged(second, "grad_norm")


def test_stage_3_takes_edits_after_an_evaluation_a_second_trainer_and_calls_of_parts(tmp_path):
    two, three = (succeed(2, two_phases, tmp_path, stage)[0] for stage in (2, 3))
    assert three == pytest.approx(two, rel=1e-3)


SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("GPTNeoX", {}),
        ("Mixtral", {"num_key_value_heads": 2, "num_local_experts": 2}),
        ("lora", {}),
    ],
)
def test_meta_models_load_under_the_names_of_their_files(tmp_path, kind, sizes):
    config = getattr(transformers, kind.replace("lora", "Llama") + "Config")
    config = config(**SMALL, **sizes, num_attention_heads=2)
    saved = transformers.AutoModelForCausalLM.from_config(config).eval()
    saved.generation_config.update(eos_token_id=[2, 5], max_new_tokens=7)
    saved.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    generation = model.generation_config
    generation.max_new_tokens = 9
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = {"zero_optimization": {"stage": 3}, "offloadd": {"weights": str(tmp_path)}}
    trainer = make(tmp_path, hf, model, deepspeed=settings, per_device_eval_batch_size=4)
    rows = torch.stack([row["labels"] for row in counting(4)])
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(saved(rows, labels=rows).loss.item(), rel=1e-5)
    assert (generation.eos_token_id, generation.max_new_tokens) == ([2, 5], 9)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


def test_sums_on_the_device_are_sent_with_each_steps_last_pass(tmp_path):
    boundaries = []

    class Watch(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            boundaries.append(trainers[0].model_wrapped.is_gradient_accumulation_boundary())

        on_pre_optimizer_step = on_substep_end

    trainers = [
        make(tmp_path, gradient_accumulation_steps=2, deepspeed={**AUTO, "offloadd": own})
        for own in ({"accumulate_on_device": True}, {})
    ]
    trainers[0].add_callback(Watch())
    norms = []
    for trainer in trainers:
        trainer.train()
        norms.append(logged(trainer, "grad_norm"))
    assert boundaries == [False, True] * 5 + [True]  # The epoch's last step has one pass.
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
