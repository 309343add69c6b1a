"""A script that uses nothing but torch: `plain.py FOLDER`. Rank 1 meets an overflow."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4))
wrapped, scaler = nn.parallel.DistributedDataParallel(model), torch.amp.GradScaler("cpu", 256)
optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
for x in torch.randn(6, 16, 4):
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(wrapped(x * (1e5 if dist.get_rank() else 1)), x)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
dist.all_reduce(total := loss.detach())
torch.save(model.state_dict() | {"loss": total}, f"{sys.argv[1]}/{dist.get_rank()}.pt")
dist.destroy_process_group()
