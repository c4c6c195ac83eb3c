"""Ways to combine offloadd with a framework that would otherwise train something else, silently."""

import accelerate
import offloadd
import offloadd.hf
import pytest
import torch
import transformers
from forked import succeed
from trainers import arguments, counting, gpt2, logged


def use_another_trainer(_rank, folder):
    args = arguments(offloadd.hf, folder, max_steps=2)

    class Converting(transformers.Trainer):
        """It does what TRL's trainers do with arguments that are not their own."""

        def __init__(self, model, args):
            super().__init__(model, transformers.TrainingArguments(**args.to_dict()))

    for kind in (transformers.Trainer, Converting):
        with pytest.raises(offloadd.ConfigError, match=f"{kind.__name__} would.*offloadd run"):
            kind(gpt2(), args)
    transformers.Trainer = offloadd.hf.Trainer
    transformers.TrainingArguments = offloadd.hf.TrainingArguments
    args = arguments(transformers, folder, max_steps=2)
    trainer = transformers.Trainer(gpt2(), args, train_dataset=counting(32))
    trainer.train()
    assert (len(logged(trainer, "loss")), trainer.optimizer.last_step.number) == (2, 2)


def test_our_arguments_need_our_trainer_which_may_take_the_stock_ones_name(tmp_path):
    succeed(1, use_another_trainer, tmp_path)


def accumulate(_rank):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(2, 1)
    optimizer = offloadd.SGD(model.parameters())
    for is_last in (False, True):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(2)))
            if is_last:
                optimizer.step()
            else:
                with pytest.raises(offloadd.ConfigError, match="sync_gradients"):
                    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(3**0.5)


def test_a_step_amid_accelerates_accumulation_is_refused():
    succeed(1, accumulate)


def test_accelerates_plugin_would_replace_our_optimizer(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(offloadd.ConfigError, match="python -m offloadd run"):
        offloadd.AdamW(torch.nn.Linear(2, 1).parameters())
