"""Time loops in turns, so that drift in the machine falls on all alike."""

import multiprocessing
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from statistics import mean, median

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TURN = 10
"""Steps that are timed together. A wait after each would keep stock's host from running ahead."""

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


def in_turns(loops: Mapping[str, Steps], steps: int) -> dict[str, list[float]]:
    """Return each loop's seconds per step in each turn. Every step counts, the first too."""
    times, order = {name: [] for name in loops}, list(loops)
    for _ in range(steps // TURN):
        for name in order:
            times[name].append(seconds(partial(advance, loops[name], TURN)) / TURN)
        order.reverse()
    return times


def advance(loop: Steps, steps: int) -> None:
    for _ in range(steps):
        next(loop)


def in_another_process(make: Callable[..., Steps], *args: object) -> Steps:
    """For a loop that patches torch, which the others must not pay for. It is ready on return."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=_take_turns, args=(theirs, make, args), daemon=True).start()
    ours.recv()

    def steps() -> Steps:
        while True:
            ours.send("go")
            ours.recv()
            yield from range(TURN)

    return steps()


def _take_turns(pipe: Connection, make: Callable[..., Steps], args: Sequence[object]) -> None:
    loop = make(*args)
    with suppress(EOFError):
        while True:
            pipe.send("ready")
            pipe.recv()
            seconds(partial(advance, loop, TURN))


def show(title: str, times: Mapping[str, float]) -> None:
    """Print each time, and its ratio to the first."""
    base = next(iter(times.values()))
    print(title)
    for name, taken in times.items():
        print(f"  {name:28}{taken * 1000:10.3f} ms{taken / base:8.3f} x", flush=True)


def show_turns(title: str, times: Mapping[str, Sequence[float]]) -> None:
    """Print the mean step and the steady one, with their ratios to the first loop's.

    The steady step is that of the median turn. The seconds beyond it are shown for the first turn,
    which has the first audit and the snapshots' allocations, and for all the later ones.
    """
    base = next(iter(times.values()))
    print(title)
    print(f"  {'':28}{'mean step':>23}{'steady step':>23}{'first turn':>13}{'later turns':>13}")
    for name, turns in times.items():
        cells = [
            f"{of(turns) * 1000:10.3f} ms{of(turns) / of(base):8.3f} x" for of in (mean, median)
        ]
        first, *later = (TURN * (each - median(turns)) for each in turns)
        print(f"  {name:28}{''.join(cells)}{first:+11.2f} s{sum(later):+11.2f} s", flush=True)
