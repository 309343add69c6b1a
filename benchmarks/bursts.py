"""Multiply the learning rate by 100 for five steps, half way through a run of each family.

    python benchmarks/bursts.py --seeds 3 --first-seed 100

Each row has the held-out loss at the end of a healthy run, and how far above that the others end.
It runs on the CPU with default settings, and needs `fork`.
"""

import argparse
import logging
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from divergence import fast_half_products
from families import FAMILIES, Family
from torch import Tensor, nn

from precision_plugin import Guard, RecoveryError

STEPS, BURST_STEPS = 600, 5


class Ending(NamedTuple):
    held_out: float
    incidents: list[str]


def in_a_child(work: Callable[[], object]) -> object:
    """Return what `work` does, and leave this process as it was, so that runs can share steps."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("A run failed.")
    return results.get()


def stock_step(family: Family, dtype: str) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
        loss = family.loss(family.draw())
    loss.backward()
    if family.max_grad_norm is not None:
        nn.utils.clip_grad_norm_(family.model.parameters(), family.max_grad_norm)
    for optimizer in family.optimizers:
        optimizer.step()
        optimizer.zero_grad()


def closure_step(family: Family, guard: Guard) -> None:
    guard.step(family.loss, family.draw())


def own_loop_step(family: Family, guard: Guard) -> None:
    with guard.autocast():
        loss = family.loss(family.draw())
    guard.backward(loss)
    guard.step()


def train(
    family: Family, way: Callable | None, factors: list[float], args: argparse.Namespace
) -> list[Ending]:
    """Return the ending after a burst of each factor. With no `way` to use a guard, it is stock."""
    step, guard = partial(stock_step, family, args.dtype), None
    if way is not None:
        guard = Guard(family.model, family.optimizers, None, family.max_grad_norm, dtype=args.dtype)
        step = partial(way, family, guard)
    groups = [group for optimizer in family.optimizers for group in optimizer.param_groups]
    rates = [group["lr"] for group in groups]

    def run(steps: range, factor: float) -> None:
        for index in steps:
            burst = factor if 0 <= index - args.at < BURST_STEPS else 1
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * family.schedule(index / STEPS) * burst
            step()

    def finish(factor: float) -> Ending:
        with suppress(RecoveryError):  # the model then holds the last good state
            run(range(args.at, STEPS), factor)
        family.model.eval()
        incidents = [f"{x.action} at {x.step}" for x in guard.incidents] if guard else []
        return Ending(family.loss(family.held_out).item(), incidents)

    run(range(args.at), 1)
    return [in_a_child(partial(finish, factor)) for factor in factors]


def fast_half_convolutions() -> torch.library.Library:
    """As `fast_half_products`: round the operands, sum in fp32, and round the result."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: object) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu")
        operands = [each if each is None else each.to(dtype).float() for each in (x, weight, bias)]
        with torch.autocast("cpu", enabled=False):
            return torch.conv2d(*operands, *options).to(dtype)

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("conv2d", convolve, "AutocastCPU")
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--factor", type=float, default=100)
    parser.add_argument("--at", type=int, default=STEPS // 2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("precision_plugin").setLevel(logging.CRITICAL)
    _kernels = fast_half_products(), fast_half_convolutions()  # in force while these are alive

    print(f"| {args.dtype} | Seed | Healthy | Stock | `guard.step` | Own loop |")
    print("|---" * 6 + "|")
    for name in args.families:
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            torch.manual_seed(seed)
            family = FAMILIES[name]()
            healthy, *hurt = in_a_child(partial(train, family, None, [1, args.factor], args))
            for way in (closure_step, own_loop_step):
                hurt += in_a_child(partial(train, family, way, [args.factor], args))
            cells = [
                ", ".join([f"{each.held_out / healthy.held_out - 1:+.1%}", *each.incidents])
                for each in hurt
            ]
            print(f"| {name} | {seed} | {healthy.held_out:.4g} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
