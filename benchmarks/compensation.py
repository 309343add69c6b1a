"""Time and weigh one AdamW step on bf16 weights: compensated, and by the other repairs.

python benchmarks/compensation.py [--cpu-time]

With `--cpu-time` the clock is the process's own, which suits a busy machine and one thread.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec

import models
import torch
from memory import peak_of
from timing import DEVICE, GPU, machine, seconds
from torch import Tensor, nn
from torch.optim import SGD, Adafactor, AdamW, Optimizer

from precision_plugin import Guard
from precision_plugin.base import nested

RATE, ROUNDS = 2e-5, 15

Make = Callable[[Iterable[Tensor]], Optimizer]


class Derived(AdamW):
    """It stands for an optimizer that the guard has never seen."""


def kahan(weights: Iterable[Tensor]) -> Optimizer:
    import optimi

    return optimi.AdamW(weights, lr=RATE, kahan_sum=True)


def stochastic(weights: Iterable[Tensor]) -> Optimizer:
    import torchao.optim

    return torchao.optim._AdamW(weights, lr=RATE, bf16_stochastic_round=True)


RIVALS: dict[str, tuple[Make, bool | str | None]] = {
    **({"optimi, Kahan": (kahan, None)} if find_spec("optimi") else {}),
    **({"torchao, stochastic": (stochastic, None)} if find_spec("torchao") else {}),
    "plain bf16, fused": (partial(AdamW, lr=RATE, fused=True), None),
    "fp32 masters, fused": (partial(AdamW, lr=RATE, fused=True), True),
    "compensated": (partial(AdamW, lr=RATE), "compensated"),
    "compensated, AMSGrad": (partial(AdamW, lr=RATE, amsgrad=True, fused=True), "compensated"),
    "compensated, a subclass": (partial(Derived, lr=RATE, fused=True), "compensated"),
    "compensated, SGD": (partial(SGD, lr=RATE, momentum=0.9), "compensated"),
    "compensated, Adafactor": (partial(Adafactor, lr=RATE), "compensated"),
}
"""How to make each optimizer, and its guard's `master_weights`. None means no guard."""


class Contender:
    """An optimizer over its own copy of the model, with gradients, warmed up."""

    def __init__(self, model: nn.Module, make: Make, master_weights: bool | str | None) -> None:
        self.weights = list(model.bfloat16().parameters())
        self.optimizer = make(self.weights)
        if master_weights is not None:
            self.guard = Guard(model, self.optimizer, dtype="bf16", master_weights=master_weights)
        for weight in self.weights:
            weight.grad = torch.randn_like(weight) / 100
        for _ in range(3):
            self.optimizer.step()

    def bytes_each(self) -> float:
        held = [[p, p.grad, self.optimizer.state[p]] for p in self.weights]
        return sum(t.nbytes for t in nested.tensors(held)) / sum(p.numel() for p in self.weights)

    def peak_share(self) -> float:
        """Return the most that a step allocates, as a share of the weights' bytes in bf16."""
        return peak_of(self.optimizer.step) / sum(2 * p.numel() for p in self.weights)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(work: models.Workload, clock: Callable[[Callable[[], object]], float]) -> None:
    """Each rival takes turns with the first, so that only two are in memory at once."""
    print(f"One optimizer step: {work}".partition(", batch")[0])
    print(f"  {'':26}{'time':>11}{'/ first':>10}{'bytes each':>12}{'peak':>9}")
    base = Contender(work.model(), *next(iter(RIVALS.values())))
    for name, rival in RIVALS.items():
        other = Contender(work.model(), *rival)
        pairs = [(clock(other.optimizer.step), clock(base.optimizer.step)) for _ in range(ROUNDS)]
        taken = statistics.median(own for own, _ in pairs)
        ratio = statistics.median(own / theirs for own, theirs in pairs)
        sizes = f"{other.bytes_each():12.2f}{other.peak_share():9.1%}"
        print(f"  {name:26}{taken * 1000:8.1f} ms{ratio:8.2f} x{sizes}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true")
    clock = cpu_seconds if parser.parse_args().cpu_time else seconds
    print(machine())
    medium = models.Workload(lambda: models.Gpt(8192, 512, 6, 128), torch.empty(0, device=DEVICE))
    compare(models.gpt() if GPU else medium, clock)
