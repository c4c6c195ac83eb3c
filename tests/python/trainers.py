"""Tiny models and data for Trainer."""

import cpu_fsdp  # noqa: F401 - here, because forked ranks do not read conftest.py
import torch
import transformers


def gpt2(layers=2, width=32, dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": width, "n_layer": layers, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def counting(count, length=8):
    """Sequences that a model can learn."""
    rows = (torch.arange(count)[:, None] * 7 + torch.arange(length)) % 62 + 2
    return [{"input_ids": row, "labels": row} for row in rows]


def arguments(library, folder, kind="TrainingArguments", **settings):
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    return getattr(library, kind)(str(folder), **{**quiet, **settings})


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
