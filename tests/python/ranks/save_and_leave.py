import sys

import offloadd
import torch
import torch.distributed as dist
from world import DEVICE, RANK

model = torch.nn.Linear(1000, 1, bias=False, device=DEVICE)
torch.nn.init.ones_(model.weight)
optimizer = offloadd.AdamW(model.parameters(), lr=0.5, weight_decay=0)
wrapped = offloadd.DataParallel(model, optimizer)
wrapped(torch.ones(1000, device=DEVICE)).backward()
optimizer.step()
if RANK == 0:
    torch.save(model.state_dict(), sys.argv[1])
    if torch.load(sys.argv[1])["weight"].max() < 0.51:
        print("saved the new weights")
dist.destroy_process_group()
