"""Time loops in turns, so that drift in the machine falls on all alike."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"

Steps = Iterator[object]
"""Takes one training step each time that it is advanced."""


def machine() -> str:
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} threads of {cpu}"
    return f"{name}, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def in_turns(loops: Mapping[str, Steps], steps: int, block: int = 10) -> dict[str, float]:
    """Return each loop's mean seconds per step. Every step counts, the first too."""
    totals, order = dict.fromkeys(loops, 0.0), list(loops)
    for _ in range(steps // block):
        for name in order:
            totals[name] += seconds(lambda loop=loops[name]: advance(loop, block))
        order.reverse()
    return {name: total / (steps // block * block) for name, total in totals.items()}


def advance(loop: Steps, steps: int) -> None:
    for _ in range(steps):
        next(loop)


def show(title: str, times: Mapping[str, float]) -> None:
    """Print each time, and its ratio to the first."""
    base = next(iter(times.values()))
    print(title)
    for name, taken in times.items():
        print(f"  {name:28}{taken * 1000:10.3f} ms{taken / base:8.3f} x", flush=True)
