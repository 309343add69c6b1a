"""Runs whose activations grow until they overflow fp16. See when each is warned, and at what cost.

python benchmarks/headroom.py --steps 300 3000              every kind of growth, in a tiny model
python benchmarks/headroom.py --steps 3000 --timed          the costliest, in a model worth timing
"""

import argparse
import json
import logging
import math
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from divergence import fast_half_products
from torch import Tensor, nn

from precision_plugin import Guard

LIMIT = torch.finfo(torch.float16).max
LENGTH = 16

Shape = Callable[[float, float], float]
SHAPES: dict[str, Shape] = {
    "linear": lambda first, part: first + (LIMIT - first) * part,
    "exponential": lambda first, part: first * (LIMIT / first) ** part,
    "square": lambda first, part: first + (LIMIT - first) * part**2,
    "late": lambda first, part: first * (LIMIT / first) ** max(0, (part - 0.4) / 0.6),
}
"""The peak that is aimed at, from the first one and the part of the run that has passed."""
CULPRITS = {"inputs": "hot", "weight": "hot", "attention": "attention", "training": "hot"}


class Attention(nn.Module):
    """Only its product of queries and keys grows. It has a mask at the limit of fp16."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        self.gain = 1.0

    def scores(self, x: Tensor) -> Tensor:
        root = math.sqrt(self.gain)
        return (self.query(x) * root) @ (self.key(x) * root).mT

    def forward(self, x: Tensor) -> Tensor:
        scores = self.scores(x) / self.gain
        hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return x + scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1) @ x


class Model(nn.Module):
    """A norm hides the growth of `hot` from the loss."""

    def __init__(self, width: int, batch: int) -> None:
        super().__init__()
        self.shape = batch, LENGTH, width
        self.hot, self.norm = nn.Linear(width, width, bias=False), nn.LayerNorm(width)
        self.attention = Attention(width)
        self.feedforward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, 2)
        )
        nn.init.normal_(self.hot.weight, std=2 / math.sqrt(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.feedforward(self.attention(self.norm(self.hot(x).float())))


class Case(NamedTuple):
    steps: int
    driver: str
    shape: str
    first: float
    noise: float = 0.0
    """The standard deviation of the logarithm of a gain on each batch."""


class Result(NamedTuple):
    warnings: list[int]
    named_it: bool
    foretold: int | None
    overflowed: int
    audits: int
    share: float
    """What the audited steps took beyond the median step, as a share of the whole run."""


class Growth:
    """Makes each batch, and has the model's peak follow the case's shape."""

    def __init__(self, case: Case, model: Model) -> None:
        self.case, self.model, self.applied = case, model, 1.0
        with torch.no_grad():
            inputs = [torch.randn(model.shape) for _ in range(9)]
            part = model.attention.scores if case.driver == "attention" else model.hot
            self.natural = statistics.median(part(x).abs().max().item() for x in inputs)
        model.attention.requires_grad_(False)
        model.hot.requires_grad_(case.driver == "training")
        groups = [{"params": [p for p in model.parameters() if p is not model.hot.weight]}]
        if case.driver == "training":
            model.hot.weight.data *= case.first / self.natural
            # Adam moves each weight by about its rate, and the loss has them all move outward.
            rate = LIMIT / self.natural * 2 / math.sqrt(model.shape[-1]) / case.steps
            groups.append({"params": [model.hot.weight], "lr": rate})
        self.optimizer = torch.optim.Adam(groups, 1e-3, fused=True)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        case, x = self.case, torch.randn(self.model.shape)
        gain = SHAPES[case.shape](case.first, step / case.steps) / self.natural
        noise = math.exp(case.noise * torch.randn(()).item())
        if case.driver == "weight":
            self.model.hot.weight.data *= gain / self.applied
            self.applied = gain
        elif case.driver == "attention":
            self.model.attention.gain = gain * noise
        return x * noise * (gain if case.driver == "inputs" else 1), x[..., :2]

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.mse_loss(self.model(batch[0]), batch[1])
        if self.case.driver != "training":
            return loss
        size = self.model.hot.weight.abs().sum()
        return loss - 10 * (size - size.detach())


def run(case: Case, width: int, batch: int, seed: int) -> Result:
    torch.manual_seed(seed)
    growth, times = Growth(case, Model(width, batch)), []
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(growth.model, growth.optimizer, dtype="fp16", log_dir=folder)
        for step in count():
            made, start = growth.batch(step), time.process_time()
            guard.step(growth.loss, made)
            if CULPRITS[case.driver] in guard.promoted or step > 2 * case.steps:
                break
            times.append(time.process_time() - start)
        guard.close()
        rows = map(json.loads, Path(folder, "incidents.jsonl").read_text().splitlines())
        audited = [row["step"] for row in rows if row["type"] == "headroom" and row["step"] < step]
    warnings = [each for each in guard.incidents if "on course" in each.message]
    said = re.search(r"about step ([\d,]+)", warnings[0].message) if warnings else None
    usual = statistics.median(times)
    return Result(
        [each.step for each in warnings],
        bool(warnings) and warnings[0].module == CULPRITS[case.driver] in guard.promoted,
        int(said[1].replace(",", "")) if said else None,
        step,
        len(audited),
        sum(times[each] - usual for each in audited) / sum(times),
    )


def cases(steps: int) -> list[Case]:
    """Growth that starts after step 100 and ends before step 1,000 falls between two audits."""
    shapes = [shape for shape in SHAPES if shape != "late" or steps > 1000]
    drivers = ["inputs", "weight", "attention"]
    return [
        *(
            Case(steps, drivers[index % 3], shape, first, noise)
            for index, (shape, first, noise) in enumerate(product(shapes, (1, 1000), (0, 0.1)))
        ),
        Case(steps, "training", "linear", 1000),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--timed", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("precision_plugin").setLevel(logging.CRITICAL)
    _kernels = fast_half_products()  # they are in force for as long as this is alive
    size = (256, 32) if args.timed else (16, 2)
    print("| Case | Growth | Warned at | Named it | Foretold | Overflowed | Audits | Their time |")
    print("|---" * 8 + "|")
    for steps in args.steps:
        for number, case in enumerate(cases(steps)):
            if number in (args.only or ([0] if args.timed else [number])):
                result = run(case, *size, seed=number)
                growth = f"{case.shape} from {case.first:,} by {case.driver}, noise {case.noise}"
                cells = number, growth, *result[:-1], f"{result.share:.2%}"
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
