"""Measure the device's peak memory in a healthy step, and the process's over a long run."""

import gc
from collections.abc import Callable
from itertools import accumulate

import models
import psutil
import torch
from loops import PLAIN
from timing import GPU, Steps, advance, machine
from torch.profiler import profile

MIB = 2**20


def peak(loop: Steps) -> int:
    """Return the most that tensors take in step 5, which is after the first audit.

    On a CPU only what the step allocates is counted: there the snapshots share the device.
    """
    gc.collect()
    before = torch.cuda.memory_allocated() if GPU else 0
    advance(loop, 5)
    held = torch.cuda.memory_allocated() - before if GPU else 0
    return held + peak_of(lambda: next(loop))


def peak_of(work: Callable[[], object]) -> int:
    """Return the most that `work` has allocated at any one time."""
    if GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as recorded:
        work()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    sizes = (each.nbytes() for each in events if each.name() == "[memory]")
    return max(accumulate(sizes, initial=0))


def healthy_step(dtype: torch.dtype) -> None:
    work = models.gpt()
    peaks = {name: peak(loop(work, dtype)) for name, loop in PLAIN.items()}
    print(f"Peak memory of a step, less the weights: {dtype}, {work}")
    for name, size in peaks.items():
        print(f"  {name:28}{size / MIB:10.1f} MiB{size / peaks['stock']:7.3f} x")


def long_run() -> None:
    print("Resident memory of the process, in MiB, after 10,000 to 100,000 steps of a tiny model")
    for name, make in list(PLAIN.items())[1:]:
        loop, sizes = make(models.mlp(8, 1, 2), torch.float16), []
        for _ in range(10):
            advance(loop, 10_000)
            sizes.append(psutil.Process().memory_info().rss / MIB)
        print(f"  {name:28}" + " ".join(f"{size:.1f}" for size in sizes), flush=True)


if __name__ == "__main__":
    print(machine())
    healthy_step(torch.bfloat16)
    long_run()
