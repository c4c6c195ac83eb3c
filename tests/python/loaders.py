"""The ways to load a model of transformers without holding it whole on each rank."""

import contextlib
import sys

import offloadd
import torch
import transformers
from offloadd._stand_in import FOLDER

STAGE_3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def prepare_rank():
    """Puts the stand-in first on the path. A save imports DeepSpeed, which takes seconds."""
    assert "deepspeed" not in sys.modules
    sys.path.insert(0, str(FOLDER))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def deepspeed_mode():
    """As in a program under `python -m offloadd run` that has given transformers its config."""
    integration = transformers.integrations.deepspeed
    config = integration.HfDeepSpeedConfig(STAGE_3)
    try:
        yield config
    finally:
        integration.unset_hf_deepspeed_config()


def under_init(loader, folder, **options):
    with offloadd.zero.Init():
        return loader.from_pretrained(folder, **options)


def through_stand_in(loader, folder, **options):
    with deepspeed_mode():
        return loader.from_pretrained(folder, **options)


def on_meta(loader, folder, **options):
    """initialize() then fills it from the folder."""
    with torch.device("meta"):
        return loader.from_config(transformers.AutoConfig.from_pretrained(folder), **options)


WAYS = {"init": under_init, "stand-in": through_stand_in, "meta": on_meta}
