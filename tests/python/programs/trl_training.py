"""A TRL script that knows nothing of offloadd. It writes its log to OUTPUT/log.json."""

import argparse
import importlib
import json
import os
import random
import signal
from pathlib import Path

import datasets
import peft
import transformers
import trl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("method", choices=("SFT", "DPO", "GRPO"))
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--deepspeed")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--best", action="store_true")
parser.add_argument("--checkpoint")
parser.add_argument("--die-after", type=int)
parser.add_argument("--local_rank", type=int)
flags = parser.parse_args()
if flags.deepspeed:  # Without a GPU, Accelerate does not do this for DeepSpeed.
    importlib.import_module("deepspeed").init_distributed("gloo")


def words(draw, least, most):
    return " ".join(f"w{draw.randrange(3, 32)}" for _ in range(draw.randint(least, most)))


def example(number):
    draw = random.Random(number)
    prompt, first, second = words(draw, 2, 4), f" {words(draw, 2, 6)}", f" {words(draw, 2, 6)}"
    return {
        "SFT": {"text": prompt + first},
        "DPO": {"prompt": prompt, "chosen": first, "rejected": second},
        "GRPO": {"prompt": prompt},
    }[flags.method]


def count_ones(completions, **_):
    return [float(text.count("1")) for text in completions]


class Death(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == flags.die_after:
            os.kill(os.getpid(), signal.SIGKILL)


sampling = {"num_generations": 2, "max_completion_length": 6, "beta": 0.05}
arguments = getattr(trl, f"{flags.method}Config")(
    flags.output,
    deepspeed=flags.deepspeed,
    use_cpu=True,
    bf16=flags.bf16,
    learning_rate=1e-2,
    adam_epsilon=1e-4,
    weight_decay=0.1,
    warmup_steps=1,
    max_grad_norm=0.3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=6,
    save_steps=2,
    eval_strategy="steps" if flags.best else "no",
    eval_steps=2,
    load_best_model_at_end=flags.best,
    logging_steps=1,
    report_to=[],
    disable_tqdm=True,
    **(sampling if flags.method == "GRPO" else {}),
)
transformers.set_seed(0)
trainer = getattr(trl, f"{flags.method}Trainer")(
    flags.model,
    args=arguments,
    train_dataset=datasets.Dataset.from_list([example(number) for number in range(32)]),
    eval_dataset=datasets.Dataset.from_list([example(number) for number in range(32, 36)]),
    peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if flags.lora else None,
    callbacks=[Death],
    **({"reward_funcs": count_ones} if flags.method == "GRPO" else {}),
)
trainer.train(resume_from_checkpoint=flags.checkpoint)
trainer.save_model()
if trainer.is_world_process_zero():
    (flags.output / "log.json").write_text(json.dumps(trainer.state.log_history))
