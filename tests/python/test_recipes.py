"""Runs the training scripts in docs/deepspeed.md and docs/large-models.md."""

import json
import os
import re

import pytest
import torch
import transformers
from forked import succeed
from manual import page
from offloadd._tensors.shards import whole
from reference import same_bits
from trainers import counting, gpt2

PAGES = page("deepspeed") + page("large-models")
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3},
}


def run_recipe(_rank, heading, folder):
    os.chdir(folder)
    os.environ["ACCELERATE_USE_CPU"] = str(not torch.cuda.is_available())
    names = {"model": gpt2(), "dataset": counting(64), "__name__": "__main__"}
    exec(re.search(rf"# {heading}\n.*?```python\n(.*?)```", PAGES, re.S)[1], names)
    return {name: whole(p).float().cpu() for name, p in names["model"].named_parameters()}


@pytest.mark.usefixtures("ranks_device")
@pytest.mark.parametrize(
    "heading",
    [
        "A training loop",
        "Hugging Face Trainer",
        "A model too large for one rank",
        "A large model with Trainer",
        "Filling a model on the meta device",
        "Accelerate",
        "Lightning",
    ],
)
def test_a_recipe_trains_two_ranks_alike(tmp_path, heading):
    (tmp_path / "ds_config.json").write_text(json.dumps(CONFIG))
    model = gpt2()
    model.save_pretrained(tmp_path / "pretrained")
    batch = transformers.default_data_collator(counting(64))
    before = model(**batch).loss
    first, second = succeed(2, run_recipe, heading, tmp_path)
    assert same_bits(first.values(), second.values())
    model.load_state_dict(first, strict=False)
    assert model(**batch).loss < before - 0.01
