"""The script of docs/tutorial.md: a fine-tune that goes on after it has been killed."""

import argparse
import hashlib
import os
import signal
from pathlib import Path
from typing import Any

import transformers
from offloadd.hf import Trainer, TrainingArguments

TOKENS_IN_A_SAMPLE = 64


class Progress(transformers.TrainerCallback):  # type: ignore[misc]
    """Prints each step's loss, and kills the process in the middle of the step `kill_at`."""

    def __init__(self, kill_at: int | None) -> None:
        self.kill_at = kill_at

    def on_pre_optimizer_step(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        if state.global_step + 1 == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs and state.is_world_process_zero:
            print(f"step {state.global_step}: loss {logs['loss']:.3f}", flush=True)


def samples_of(text: str, model_name: str) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][0]
    rows = tokens.unfold(0, TOKENS_IN_A_SAMPLE, TOKENS_IN_A_SAMPLE)
    return [{"input_ids": row, "labels": row} for row in rows]


def fingerprint(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the name of the job, and of its folder under runs/")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die in this step")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    options = parser.parse_args()
    name, folder = options.name, f"runs/{options.name}"
    # The text to learn is this project's licence, since every checkout has it.
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    dataset = samples_of(text, options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)

    config = {
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "offloadd": {"job": name, "resume": folder},
    }
    args = TrainingArguments(
        folder,
        deepspeed=config,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        max_steps=8,
        save_steps=4,
        save_total_limit=1,
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=dataset, callbacks=[Progress(options.kill_at)])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

    if trainer.is_world_process_zero():
        weights = Path(folder, f"checkpoint-{args.max_steps}", "model.safetensors")
        print(f"the weights are in {weights}, and their hash is {fingerprint(weights)}")


if __name__ == "__main__":
    main()
