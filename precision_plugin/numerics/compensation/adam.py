"""torch's Adam and AdamW in one pass over memory, with nothing widened outside the registers."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from precision_plugin.base.parallel import local
from precision_plugin.numerics.compensation import adam_cpu, rounding
from precision_plugin.numerics.compensation.state import REMAINDER

Kernel = Callable[[Sequence[Sequence[Tensor]], Tensor], None]
"""Takes the first five arguments of `update` for each weight, and a row of factors for each."""

_WORTH_COMPILING = {"cpu": 2**16, "cuda": 2**24}
"""The number of weights from which a kernel repays the time that it takes to build."""
_DTYPES = (torch.bfloat16, torch.int8, torch.bfloat16, torch.bfloat16, torch.bfloat16)


def update(
    weight: Tensor, remainder: Tensor, grad: Tensor, mean: Tensor, square: Tensor, factors: Tensor
) -> None:
    """Take one step. It is compiled for a GPU, and `adam_cpu` repeats it in C."""
    sign, l2, gain1, gain2, decay, rate, correction, eps, dither = factors[:9].unbind()
    x = rounding.widen_weight(weight, remainder)
    g = grad.float() * sign + x * l2
    m = mean.float() + (g - mean.float()) * gain1
    v = square.float() + (g * g - square.float()) * gain2
    x = x * decay - m * rate / (v.sqrt() * correction + eps)
    rounding.round_weight(x, weight, remainder, dither.int())
    rounding.round_state(m, mean, dither.int())
    rounding.round_state(v, square, dither.int())


def applies_to(optimizer: Optimizer, weights: Sequence[Tensor]) -> bool:
    smallest = _WORTH_COMPILING.get(weights[0].device.type, float("inf"))
    return type(optimizer) in (Adam, AdamW) and sum(p.numel() for p in weights) >= smallest


@functools.cache
def kernel_for(device: torch.device) -> Kernel | None:
    """Build the kernel, and check it against `update`. None if that fails."""
    try:
        kernel = adam_cpu.build() if device.type == "cpu" else compile_update()
        check(kernel, device)
    except Exception as error:  # no compiler, no Triton, or any of the ways that they fail
        reason = str(error).strip().partition("\n")[0]
        logging.getLogger("precision_plugin").warning(
            "Compensated Adam takes a slower path, since its kernel could not be built: %s", reason
        )
        return None
    return kernel


def compile_update() -> Kernel:
    compiled = torch.compile(update, dynamic=True, fullgraph=True)

    def kernel(jobs: Sequence[Sequence[Tensor]], factors: Tensor) -> None:
        # Flat, and not views, so that one compilation serves every shape.
        with torch.autocast(factors.device.type, enabled=False):
            for tensors, row in zip(jobs, factors, strict=True):
                run: Any = compiled if tensors[0].numel() > 1 else update
                run(*(each.view(-1).detach() for each in tensors), row.detach())

    return kernel


@torch.no_grad()
def check(kernel: Kernel, device: torch.device) -> None:
    """Raise unless the kernel agrees with `update`, but for the order of roundings."""
    ramp = torch.linspace(-1, 1, 2**16 + 1, dtype=torch.float32, device="cpu")
    values = (ramp + 2, ramp * 100, ramp.flip(0), ramp / 2, ramp.square() + 1)
    expected = [each.to(dtype) for each, dtype in zip(values, _DTYPES, strict=True)]
    got = [each.to(device, copy=True) for each in expected]
    options = {"lr": 1e-2, "betas": (0.5, 0.75), "eps": 1e-8, "weight_decay": 0.1}
    factors = _factors(options, ramp.new_full([1], 3), dither=12345)
    update(*expected, factors[0])  # type: ignore[call-arg]
    kernel([got], factors.to(device))
    weight, remainder, *others = (each.cpu() for each in got)
    wanted = rounding.widen_weight(expected[0], expected[1])
    torch.testing.assert_close(rounding.widen_weight(weight, remainder), wanted, rtol=1e-4, atol=0)
    torch.testing.assert_close(others, expected[2:])


def step(
    kernel: Kernel, optimizer: Optimizer, weights: Sequence[Tensor], dithers: Mapping[int, int]
) -> list[Tensor]:
    """Update those of `weights` that the kernel can take, and return the others.

    A weight's first step is left to the optimizer, which makes its state.
    """
    waiting = {id(weight): weight for weight in weights}
    device = weights[0].device
    for group in optimizer.param_groups:
        jobs, counts, dither = [], [], 0
        for weight in () if group["amsgrad"] else group["params"]:
            state = optimizer.state[weight] if id(weight) in waiting else {}
            if (tensors := _arguments(weight, state, device)) is not None:
                jobs.append(tensors)
                counts.append(state["step"])
                dither = dithers[id(waiting.pop(id(weight)))]
        if jobs:
            torch._foreach_add_(counts, 1)
            factors = _factors(group, torch.stack(counts), dither)
            kernel(jobs, factors.to(device, non_blocking=factors.is_cpu))
    return list(waiting.values())


def _arguments(
    weight: Tensor, state: Mapping[str, Any], device: torch.device
) -> list[Tensor] | None:
    found = (weight, state.get(REMAINDER), weight.grad, *map(state.get, ("exp_avg", "exp_avg_sq")))
    tensors = [local(each) for each in found if each is not None]
    usable = len(tensors) == len(_DTYPES) and all(
        (each.dtype, each.device, each.shape) == (dtype, device, tensors[0].shape)
        and each.layout == torch.strided
        and each.is_contiguous()
        for each, dtype in zip(tensors, _DTYPES, strict=True)
    )
    return tensors if usable else None


def _factors(group: Mapping[str, Any], counts: Tensor, dither: int) -> Tensor:
    """Return a row for each step count. They stay on the counts' device, so nothing waits."""

    def near(value: Any) -> Any:
        return value.to(counts.device).reshape(()) if isinstance(value, Tensor) else value

    counts = counts.double()
    rate, beta1, beta2 = map(near, (group["lr"], *group["betas"]))
    decay, decoupled = group["weight_decay"], group.get("decoupled_weight_decay")
    columns = (
        -1 if group.get("maximize") else 1,
        0 if decoupled else decay,
        1 - beta1,
        1 - beta2,
        1 - rate * decay if decoupled else 1,
        rate / (1 - beta1**counts),
        (1 - beta2**counts).rsqrt(),
        group["eps"],
        dither,
    )
    factors = counts.new_zeros((len(counts), adam_cpu.ROW), dtype=torch.float32)
    for index, column in enumerate(columns):
        factors[:, index].add_(column)
    return factors
