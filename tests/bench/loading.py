"""Measures each rank's anonymous memory while four ranks load a model for stage 3 on the CPU.

A rank may peak at its share of the weights plus two of the largest units. The peak runs from before
from_pretrained until initialize() has returned, and excludes what the process held before.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import threading
from pathlib import Path

import offloadd
import torch
import transformers
from daemons import Daemon, status_bytes
from forked import succeed
from loaders import STAGE_3, WAYS, prepare_rank

RANKS, MIB = 4, 1 << 20
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MODELS = {"llama": {"intermediate_size": 4096}, "qwen3_moe": EXPERTS}
CONFIG = STAGE_3 | {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {}}}
LOADER = transformers.AutoModelForCausalLM


class Peak:
    """The growth of anonymous memory. The kernel keeps no peak of it, so a thread samples it."""

    def __enter__(self):
        ctypes.CDLL(None).malloc_trim(0)
        self._before, self.bytes = status_bytes("RssAnon"), 0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self):
        while not self._ended.wait(0.001):
            self.bytes = max(self.bytes, status_bytes("RssAnon") - self._before)

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()


def save(kind, folder, **sizes):
    """Returns the bytes of the model, and of its largest unit: a layer, or all outside them."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | sizes)
    with torch.device("meta"):
        model = LOADER.from_config(config, dtype=torch.bfloat16)
    for param in model.to_empty(device="cpu").parameters():
        param.data.fill_(0.01)
    model.save_pretrained(folder)
    layers = [sum(p.nbytes for p in layer.parameters()) for layer in model.model.layers]
    total = sum(p.nbytes for p in model.parameters())
    return total, max(*layers, total - sum(layers))


def measure(_rank, way, small, large):
    prepare_rank()
    for folder in (small, large):  # The small one imports what is needed.
        with Peak() as peak:
            engine = offloadd.initialize(model=WAYS[way](LOADER, folder), config=CONFIG)[0]
        engine.destroy()
    return peak.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--way", choices=WAYS, action="append", help="by default, all")
    arguments = parser.parse_args()
    prepare_rank()
    print("| Model | Way | Weights | Share | Largest unit | Limit | Peak of each rank (MiB) |")
    print("|---|---|---|---|---|---|---|")
    is_met = True
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        for kind in MODELS:
            small, large = Path(folder, kind, "small"), Path(folder, kind, "large")
            save(kind, small, num_hidden_layers=1, hidden_size=32, vocab_size=32)
            total, unit = save(kind, large, num_hidden_layers=arguments.layers)
            limit = total // RANKS + 2 * unit
            for way in arguments.way or WAYS:
                peaks = succeed(RANKS, measure, way, small, large)
                # In its DeepSpeed mode, transformers reads the files on the first rank.
                is_met &= max(peaks[way == "stand-in" :]) <= limit
                figures = [each // MIB for each in (total, total // RANKS, unit, limit)]
                each_rank = ", ".join(str(peak // MIB) for peak in peaks)
                print("|", " | ".join(map(str, (kind, way, *figures, each_rank))), "|", flush=True)
    print("All are within the limit." if is_met else "Some are OVER the limit.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
