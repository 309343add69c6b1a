"""Make a small language model diverge, and compare the guard with three simple rivals.

    python benchmarks/divergence.py --dtype fp16 --seeds 3 --width 64

Each cell is the median held-out loss over the seeds. It runs on the CPU, and needs `fork`.
"""

import argparse
import logging
import math
import multiprocessing
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_plugin import Guard, RecoveryError

SYMBOLS, CONTEXT, BATCH = 128, 32, 8
RATE, WARM_UP, SHARED_STEPS, TROUBLE = 1e-2, 30, 300, 335
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

Step = Callable[[Tensor], object]


class Scenario(NamedTuple):
    """What follows the healthy steps that all scenarios share."""

    steps: int
    factor: Callable[[int], float] = lambda _: 1
    """On the learning rate, given the steps since the trouble began."""
    spoil: Callable[[Tensor], Tensor] = lambda batch: batch
    """Applied to the batches of the first 40 steps of trouble."""


SCENARIOS = {
    "Healthy": Scenario(160),
    "Learning rate x100 for 5 steps": Scenario(160, lambda t: 100 if 0 <= t < 5 else 1),
    "x20 for 10 steps": Scenario(160, lambda t: 20 if 0 <= t < 10 else 1),
    "A ramp to x100 over 250 steps": Scenario(285, lambda t: 100 ** (max(t, 0) / 250)),
    "40 steps of one repeated byte": Scenario(110, spoil=lambda b: torch.full_like(b, ord("#"))),
    "40 steps of random bytes": Scenario(110, spoil=lambda b: torch.randint_like(b, SYMBOLS)),
}


class LanguageModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.symbols(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)

    def loss(self, batch: Tensor) -> Tensor:
        """Outside `forward`, so that the guard cannot compute it again in the own loop."""
        return F.cross_entropy(self(batch[:, :-1]).float().mT, batch[:, 1:])


def rival(model: LanguageModel, optimizer: Any, dtype: str, clip: bool, skip: bool) -> Step:
    """Stock AMP. `skip` drops a step whose loss or norm is 6 sigma above those of the last 128."""
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == "fp16")
    history: deque[list[float]] = deque(maxlen=128)

    def step(batch: Tensor) -> None:
        with torch.autocast("cpu", DTYPES[dtype]):
            loss = model.loss(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1 if clip else 1e30)
        figures, usual = [loss.item(), norm.item()], True
        if skip and len(history) > 8:
            spread, mean = torch.std_mean(torch.tensor(history), 0)
            usual = bool((torch.tensor(figures) <= mean + 6 * spread).all())
        if usual:
            scaler.step(optimizer)
        if math.isfinite(sum(figures)):
            history.append(figures)
        scaler.update()
        optimizer.zero_grad()

    return step


def guarded(model: LanguageModel, optimizer: Any, dtype: str, own: bool, mode: str) -> Step:
    guard = Guard(model, optimizer, dtype=dtype, divergence=mode)

    def own_loop(batch: Tensor) -> None:
        with guard.autocast():
            loss = model.loss(batch)
        guard.backward(loss)
        guard.step()

    return own_loop if own else partial(guard.step, model.loss)


METHODS = {
    "Stock": partial(rival, clip=False, skip=False),
    "Clipping": partial(rival, clip=True, skip=False),
    "6-sigma skip": partial(rival, clip=False, skip=True),
    "`guard.step(fn)`": partial(guarded, own=False, mode="rollback"),
    "Own loop": partial(guarded, own=True, mode="rollback"),
    "`guard.step(fn)`, eager": partial(guarded, own=False, mode="eager"),
    "Own loop, eager": partial(guarded, own=True, mode="eager"),
}


def fast_half_products() -> torch.library.Library:
    """Accumulate in fp32 and round the result, like a GPU. Most CPUs have no fast half kernel."""

    def product(op: Callable[..., Tensor], *operands: Tensor, **options: Any) -> Tensor:
        result = torch.empty(0)
        op(*(each.float() for each in operands), **options, out=result)
        return result.to(operands[0].dtype)

    kernels = torch.library.Library("aten", "IMPL")
    for op in (torch.mm, torch.addmm, torch.bmm):
        kernels.impl(op.__name__, partial(product, op), "CPU")
    return kernels


def read_text() -> tuple[Tensor, Tensor]:
    """Return training and held-out rows of Python's own reference manual."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[256:], rows[:256]


def train(method: str, seed: int, dtype: str, width: int) -> dict[str, float]:
    """Return the held-out loss at the start, and at the end of each scenario."""
    rows, held_out = read_text()
    torch.manual_seed(seed)
    model = LanguageModel(width)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    step, context = METHODS[method](model, optimizer, dtype), multiprocessing.get_context("fork")
    score = context.Value("d")

    def run(first: int, scenario: Scenario) -> None:
        with suppress(RecoveryError):  # the model then holds the last good state
            for index in range(first, first + scenario.steps):
                warm = min(1, (index + 1) / WARM_UP)
                optimizer.param_groups[0]["lr"] = RATE * warm * scenario.factor(index - TROUBLE)
                batch = rows[torch.randint(len(rows), (BATCH,))]
                step(scenario.spoil(batch) if 0 <= index - TROUBLE < 40 else batch)
        score.value = model.loss(held_out).nan_to_num(math.inf, math.inf).item()

    scores = {"Untrained": model.loss(held_out).item()}
    run(0, Scenario(SHARED_STEPS))
    for name, scenario in SCENARIOS.items():
        child = context.Process(target=run, args=(SHARED_STEPS, scenario))
        child.start()
        child.join()
        if child.exitcode:
            raise RuntimeError(f"{method} failed in {name!r}, with seed {seed}.")
        scores[name] = score.value
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=48)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("precision_plugin").setLevel(logging.CRITICAL)
    _kernels = fast_half_products()  # they are in force for as long as this is alive

    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for method in METHODS:
        for seed in range(args.seeds):
            for name, score in train(method, seed, args.dtype, args.width).items():
                table[name][method].append(score)
    print(f"| {args.dtype} |", " | ".join(METHODS), "|\n" + "|---" * (len(METHODS) + 1) + "|")
    for name, row in table.items():
        print(f"| {name} |", " | ".join(f"{statistics.median(x):.2f}" for x in row.values()), "|")


if __name__ == "__main__":
    main()
