"""offloadd.hf"""

import gc

import offloadd
import peft
import pytest
import torch
import transformers
from forked import succeed
from offloadd import hf
from reference import same_bits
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
        (1, None, {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5}),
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


def test_clashes_are_refused_together(tmp_path):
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
