"""An Accelerate loop that knows nothing of offloadd. It writes its log to OUTPUT/log.json."""

import argparse
import json
import os
from pathlib import Path

import accelerate
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--checkpoint")
flags = parser.parse_args()

has_deepspeed = "ACCELERATE_USE_DEEPSPEED" in os.environ
if has_deepspeed:
    import deepspeed

    deepspeed.init_distributed("gloo")  # Without a GPU, Accelerate does neither of these.
    accelerate.PartialState(cpu=True)
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=not has_deepspeed)
model = transformers.AutoModelForCausalLM.from_pretrained(flags.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 16)
tokens = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
loader = torch.utils.data.DataLoader(tokens, batch_size=2)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

step, log = 0, []
if flags.checkpoint:
    accelerator.load_state(flags.checkpoint)
    step = int(flags.checkpoint.rpartition("-")[2])
    loader = accelerator.skip_first_batches(loader, 2 * step)
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        log.append({"step": step, "loss": loss.item(), "grad_norm": float(norm)})
        if step == 2:
            accelerator.save_state(flags.output / "checkpoint-2")

accelerator.unwrap_model(model).save_pretrained(
    flags.output,
    is_main_process=accelerator.is_main_process,
    state_dict=accelerator.get_state_dict(model),
)
if accelerator.is_main_process:
    (flags.output / "log.json").write_text(json.dumps(log))
