"""Runs unchanged programs for DeepSpeed under `python -m offloadd run`, on 2 ranks.

Each must give the losses and gradient norms of the real DeepSpeed, or of the stock run where that
cannot run without a GPU. It must also resume to the same bits, and save a model that loads.
"""

import argparse
import dataclasses
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

from daemons import Daemon, free_port
from framework_runs import (
    Accelerate,
    Plain,
    Trl,
    distance,
    expect_loadable,
    expect_same_bits,
    save_model,
    train,
)

STAGES = (2, 3)


@dataclasses.dataclass(frozen=True)
class LlamaFactory:
    """Its own YAML, data and configs, with a tiny model. A stage of None runs under DDP."""

    stage: int | None
    recipe: str

    def command(self, model, output, checkpoint):
        home = Path(os.environ["LLAMAFACTORY"])
        (source,) = filter(Path.is_dir, home.glob("llamafactory-*"))
        config = source / f"examples/deepspeed/ds_z{self.stage}_offload_config.json"
        changes = {
            "model_name_or_path": model,
            "deepspeed": config if self.stage else "null",
            "dataset_dir": source / "data",
            "output_dir": output,
            "resume_from_checkpoint": checkpoint or "null",
            **{"template": "default", "max_samples": 32, "cutoff_len": 48, "use_cpu": "true"},
            **{"preprocessing_num_workers": 1, "dataloader_num_workers": 0, "bf16": "false"},
            **{"max_steps": 6, "save_steps": 2, "logging_steps": 1, "plot_loss": "false"},
            **{"learning_rate": 0.01, "adam_epsilon": 0.0001},
        }
        return [
            *("env", "FORCE_TORCHRUN=1", "NPROC_PER_NODE=2", f"MASTER_PORT={free_port()}"),
            *(f"PYTHON_EXEC={home}/bin/python", home / "bin/llamafactory-cli", "train"),
            *(source / "examples" / self.recipe, *(f"{k}={v}" for k, v in changes.items())),
        ]


CASES = [
    *(
        Trl(stage, method, flags)
        for method in ("SFT", "DPO", "GRPO")
        for flags in ((), ("--lora",))
        for stage in STAGES
    ),
    Trl(3, "SFT", ("--bf16",)),
    *(kind(stage) for kind in (Accelerate, Plain) for stage in STAGES),
    LlamaFactory(2, "train_full/qwen3_full_sft.yaml"),
    LlamaFactory(3, "train_full/qwen3_full_sft.yaml"),
    LlamaFactory(3, "train_lora/qwen3_lora_sft_ds3.yaml"),
]


def check(case, model, folder):
    """Returns the distances from the reference: of the whole run, and after DeepSpeed's save."""
    is_stock = isinstance(case, LlamaFactory)
    reference = dataclasses.replace(case, stage=None) if is_stock else case
    wanted = train(reference, model, folder / "reference", prefix=())
    found = train(case, model, folder / "ours")
    assert found.keys() == wanted.keys()
    distances = [distance(found, wanted)]
    expect_loadable(folder / "ours")
    train(case, model, folder / "resumed", folder / "ours/checkpoint-2")
    expect_same_bits(folder / "resumed", folder / "ours")
    if case in [Trl(stage, "SFT") for stage in STAGES]:
        taken = train(case, model, folder / "taken", folder / "reference/checkpoint-2")
        distances.append(distance(taken, wanted))
    assert max(distances) < (0.03 if "--bf16" in str(case) else 1e-3), (found, wanted)
    return distances


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases")
    pattern, failures = parser.parse_args().pattern, 0
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        model = save_model(Path(folder, "model"))
        for number, case in enumerate(each for each in CASES if re.search(pattern, str(each))):
            try:
                distances = check(case, model, Path(folder, str(number)))
                print(case, "is within", *(f"{each:.1e}" for each in distances), flush=True)
            except AssertionError:
                print(case, "FAILED", traceback.format_exc(), flush=True)
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
