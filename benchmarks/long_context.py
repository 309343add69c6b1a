"""Time an audited step of a two-layer GPT beside a plain one, as the sequence grows."""

from functools import partial

import models
import torch
from timing import DEVICE, GPU, machine, seconds

from precision_plugin import Guard


def first_step(work: models.Workload, audit: bool) -> float:
    """A guard audits its first step, so each measurement makes a new one."""
    model = work.model()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    guard = Guard(model, optimizer, dtype="bf16", audit=audit, snapshot_every=None)
    taken = seconds(partial(guard.step, model, work.batches[0]))
    guard.close()
    if guard.incidents:
        raise SystemExit(f"The model is not healthy: {guard.incidents[0].message}")
    return taken


if __name__ == "__main__":
    print(machine())
    width, lengths = (2048, (8192, 32768)) if GPU else (64, (256, 1024))
    for length in lengths:
        ids = torch.randint(1024, (1, 1, length), device=DEVICE)
        work = models.Workload(partial(models.Gpt, 1024, width, 2, length), ids)
        plain, audited = (min(first_step(work, on) for _ in range(2)) for on in (False, True))
        print(f"  {length:6,} tokens: {plain:.3f} s plain, {audited:.3f} s audited", flush=True)
