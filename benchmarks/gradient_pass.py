"""Time the check, unscale and clip of GPT-2's gradients, scaled as for fp16.

No public call does that alone, so this calls what a step does. The second table has a fused AdamW
step too.
"""

from collections.abc import Callable

import torch
from loops import MAX_NORM, adamw
from models import gpt2
from timing import DEVICE, machine, seconds, show
from torch import nn

from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics import gradients, norms

SCALE, ROUNDS = 65536.0, 20

with torch.device(DEVICE):
    model = gpt2()
weights, optimizer = list(model.parameters()), adamw(model)
scaler = torch.amp.GradScaler(DEVICE, SCALE)
scaler.scale(torch.zeros((), device=DEVICE))
scaled = [torch.randn_like(weight) * SCALE for weight in weights]
for weight in weights:
    weight.grad = torch.empty_like(weight)


def stock(then_step: bool = False) -> None:
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(weights, MAX_NORM)
    if then_step:
        scaler.step(optimizer)
    scaler.update()


def factor() -> float | torch.Tensor:
    _, norm = norms.read(ALONE, (), weights)
    return norms.unscale_and_clip_factor(weights, norm / SCALE, MAX_NORM, SCALE)


def ours(then_step: bool = False) -> None:
    gradients.multiply(weights, factor())
    if then_step:
        optimizer.step()


def compare(title: str, ways: dict[str, Callable[[], object]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            torch._foreach_copy_([weight.grad for weight in weights], scaled)
            times[name].append(seconds(way))
    show(title, {name: sorted(each)[ROUNDS // 2] for name, each in times.items()})


print(f"{machine()}; {sum(map(torch.numel, weights)):,} gradients, median of {ROUNDS}")
compare("Check, unscale and clip", {"stock": stock, "ours": ours})
compare(
    "And a fused AdamW step",
    {"stock": lambda: stock(then_step=True), "ours": lambda: ours(then_step=True)},
)
