"""Time a protected run with ten times the modules, the parameters or the steps."""

from functools import partial

import models
import torch
from loops import PLAIN, closure, stock
from models import Workload
from timing import advance, machine, seconds, show
from torch import nn

from precision_plugin import Guard


def run(work: Workload, steps: int) -> float:
    """Both forms of `Guard`, from the start: the first audit and the snapshots are counted."""
    loops = (make(work, torch.float16) for make in list(PLAIN.values())[1:])
    return seconds(lambda: [advance(loop, steps) for loop in loops])


def run_stock(work: Workload, steps: int) -> float:
    return seconds(partial(advance, stock(work, torch.float16), steps))


def repair(layers: int) -> float:
    """The first step of a model whose last layer overflows."""
    work = models.mlp(8, layers, 2)
    model = work.model()
    nn.init.constant_(model.layers[-1][0].bias, 1e5)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0), dtype="fp16", init_scale=1)
    taken = seconds(partial(guard.step, model, work.batches[0]))
    if not guard.promoted:
        raise SystemExit("Nothing was promoted.")
    return taken


CASES = {
    "Modules: 300 of them, 100 steps": lambda n: run(models.mlp(8, 100 * n, 2), 100),
    "The same under stock AMP": lambda n: run_stock(models.mlp(8, 100 * n, 2), 100),
    "Modules: 300 of them, one repair": lambda n: repair(100 * n),
    "Parameters: 3.2M, 100 steps": lambda n: run(models.recommender(25_000 * n), 100),
    "Steps: 1,000 of a tiny model": lambda n: run(models.mlp(8, 1, 2), 1000 * n),
}

if __name__ == "__main__":
    print(machine())
    advance(closure(models.mlp(8, 1, 2), torch.float16), 3)
    repair(1)
    for title, case in CASES.items():
        show(title, {"as stated": case(1), "ten times as many": case(10)})
