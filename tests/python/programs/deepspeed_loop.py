"""A DeepSpeed script that knows nothing of offloadd. It writes its log to OUTPUT/log.json."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed.ops.adam import DeepSpeedCPUAdam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--checkpoint")
parser.add_argument("--local_rank", type=int, required=True)
flags = deepspeed.add_config_arguments(parser).parse_args()

deepspeed.init_distributed("gloo")
model = transformers.AutoModelForCausalLM.from_pretrained(flags.model).train()
optimizer = DeepSpeedCPUAdam(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)
engine = deepspeed.initialize(flags, model, optimizer)[0]
if flags.checkpoint:
    engine.load_checkpoint(flags.checkpoint)

log = []
for step in range(engine.global_steps + 1, 7):
    for part in range(engine.gradient_accumulation_steps()):
        seed = 100 * step + 10 * part + deepspeed.comm.get_rank()
        batch = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(seed))
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
    norm = float(engine.get_global_grad_norm())
    log.append({"step": step, "loss": loss.item(), "grad_norm": norm})
    if step == 2:
        engine.save_checkpoint(flags.output / "checkpoint-2")

with deepspeed.zero.GatheredParameters(model.parameters()):
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
model.save_pretrained(flags.output, state_dict=state)
if deepspeed.comm.get_rank() == 0:
    (flags.output / "log.json").write_text(json.dumps(log))
