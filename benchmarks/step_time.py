"""Time healthy steps against stock AMP, with default settings: snapshots and audits are counted."""

import argparse
from importlib.util import find_spec

import models
import torch
from frameworks import FRAMEWORKS, lightning
from loops import CHECKED_AT_STEP, PLAIN, stock
from models import Workload
from timing import GPU, Steps, advance, in_another_process, in_turns, machine, show_turns

CASES = {
    "tiny": (lambda: models.mlp(32, 3, 16), torch.float16, 10_000),
    "heavy": (lambda: models.recommender(250_000), torch.float16, 1000),
    "tables": (lambda: models.tables(24, 30_000), torch.float16, 300),
    "crowd": (lambda: models.crowd(2665), torch.float16, 2000),
    "heavy-mlp": (lambda: models.mlp(2048, 6, 1), torch.float16, 300),
    "gpt": (models.gpt, torch.bfloat16, 1000),
}
if GPU:
    CASES["gpt-fp16"] = (models.gpt, torch.float16, 1000)
    CASES["resnet"] = (models.resnet, torch.bfloat16, 1000)


def warm_up(work: Workload, dtype: torch.dtype) -> None:
    """Load the kernels, and the parts of torch that it imports on first use."""
    advance(stock(work, dtype), 3)
    for loop in PLAIN.values():
        advance(loop(models.mlp(8, 1, 2), dtype), 3)


def one_line(case: str) -> Steps:
    make, dtype, _ = CASES[case]
    warm_up(work := make(), dtype)
    return stock(work, dtype, protected=True)


def plain(case: str, steps: int | None) -> None:
    make, dtype, usual = CASES[case]
    work, steps = make(), steps or usual
    warm_up(work, dtype)
    loops = {name: loop(work, dtype) for name, loop in (PLAIN | CHECKED_AT_STEP).items()}
    loops["protect(model, optimizer)"] = in_another_process(one_line, case)
    show_turns(f"{case}: {dtype}, {work}, {steps:,} steps", in_turns(loops, steps))


def framework(name: str, steps: int | None) -> None:
    if find_spec(name) is None:
        return print(f"{name}: not installed, so not measured")
    work, steps, loop = models.gpt(), steps or 1000, FRAMEWORKS[name]
    warm_up(work, torch.bfloat16)
    advance(loop(work, protected=False), 3)
    loops = {"stock": loop(work, protected=False), "protected": loop(work, protected=True)}
    return show_turns(f"{name}: {torch.bfloat16}, {work}, {steps:,} steps", in_turns(loops, steps))


def accumulating(steps: int | None) -> None:
    work, steps = models.mlp(32, 3, 16), steps or 2000
    warm_up(work, torch.bfloat16)
    loops = {"stock": lightning(work, protected=False, accumulate=8)}
    for check in ("call", "step"):
        loops[f'check="{check}"'] = lightning(work, protected=True, accumulate=8, check=check)
    show_turns(f"Lightning, accumulating 8: {work}, {steps:,} steps", in_turns(loops, steps))


def main() -> None:
    known = [*CASES, *FRAMEWORKS, "accumulating"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=known, default=known)
    parser.add_argument("--steps", type=int, help="in place of each case's own number")
    args = parser.parse_args()
    print(machine())
    for case in args.cases:
        if case == "accumulating":
            accumulating(args.steps)
        else:
            (plain if case in CASES else framework)(case, args.steps)


if __name__ == "__main__":
    main()
