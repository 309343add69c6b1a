"""Measure, scale and set aside gradients."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Stash = list[tuple[Tensor, Tensor]]
"""Gradients taken off their parameters, as (parameter, gradient)."""


def read(losses: Sequence[Tensor], parameters: Iterable[Tensor] = ()) -> tuple[float, float]:
    """Return the sum of `losses` and the norm of the gradients, in one host read.

    The norm is finite exactly when every gradient is.
    """
    grads = [
        p.grad.coalesce().values() if p.grad.is_sparse else p.grad
        for p in parameters
        if p.grad is not None
    ]
    figures = [loss.detach().reshape(()) for loss in losses]
    figures.append(torch.nn.utils.get_total_norm(grads))
    device = figures[-1 if grads else 0].device
    *parts, norm = torch.stack([figure.to(device) for figure in figures]).tolist()
    if norm == math.inf:  # squares can overflow where no gradient does
        norm = math.hypot(*(_wide_norm(grad) for grad in grads))
    return sum(parts, 0.0), norm


def _wide_norm(grad: Tensor) -> float:
    peak = float(grad.abs().max()) if grad.numel() else 0.0
    return peak * float((grad / peak).abs().float().norm()) if 0 < peak < math.inf else peak


@torch.no_grad()
def multiply(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients in place. One pass serves to unscale and to clip."""
    if factor == 1:
        return
    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            groups.setdefault((grad.device, grad.dtype, grad.layout), []).append(grad)
    for grads in groups.values():
        torch._foreach_mul_(grads, factor)


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Return what `clip_grad_norm_` would multiply by."""
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def discard(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def take(parameters: Iterable[Tensor]) -> Stash:
    """Take the gradients off their parameters, out of reach of a backward that may fail."""
    stash = [(p, p.grad) for p in parameters if p.grad is not None]
    discard(p for p, _ in stash)
    return stash


@torch.no_grad()
def add_back(stash: Stash) -> None:
    """Add what `take` returned to whatever the parameters hold now."""
    for parameter, grad in stash:
        fresh = parameter.grad
        if fresh is None:
            parameter.grad = grad
        else:
            parameter.grad = fresh.add_(grad) if grad.is_sparse else grad.add_(fresh)
