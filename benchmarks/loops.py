"""Plain loops with fused AdamW and clipping: torch's own AMP, the one line, and `Guard`."""

from functools import partial
from itertools import cycle

import torch
from models import Workload
from timing import DEVICE, Steps
from torch import Tensor, nn

from precision_plugin import Guard, protect

MAX_NORM = 1.0


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def stock(work: Workload, dtype: torch.dtype, protected: bool = False) -> Steps:
    model = work.model()
    optimizer, scaler = adamw(model), torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)
    if protected:
        protect(model, optimizer)

    def step(batch: Tensor) -> None:
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            loss = model(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return map(step, cycle(work.batches))


def closure(work: Workload, dtype: torch.dtype) -> Steps:
    model = work.model()
    guard = Guard(model, adamw(model), max_grad_norm=MAX_NORM, dtype=dtype)
    return (guard.step(model, batch) for batch in cycle(work.batches))


def own_loop(work: Workload, dtype: torch.dtype, check: str = "call") -> Steps:
    model = work.model()
    guard = Guard(model, adamw(model), max_grad_norm=MAX_NORM, dtype=dtype, check=check)

    def step(batch: Tensor) -> None:
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss)
        guard.step()

    return map(step, cycle(work.batches))


PLAIN = {"stock": stock, "guard.step(loss_fn, batch)": closure, "your own loop": own_loop}
CHECKED_AT_STEP = {'your own loop, check="step"': partial(own_loop, check="step")}
