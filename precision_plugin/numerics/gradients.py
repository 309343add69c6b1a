"""Measure, scale and set aside gradients."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from precision_plugin.parallel import local, pieces
from precision_plugin.ranks import Ranks

Stash = list[tuple[Tensor, Tensor]]
"""Copies of gradients, as (parameter, gradient)."""


def read(
    ranks: Ranks, losses: Sequence[Tensor], parameters: Iterable[Tensor] = ()
) -> tuple[float, float]:
    """Return the sum of `losses` and the norm of the gradients, in one host read.

    The loss is the mean over the ranks. The norm is finite exactly when every gradient is, on
    every rank.
    """
    by_pieces: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            by_pieces.setdefault(pieces(grad), []).append(values)
    figures = [loss.detach().reshape(()) for loss in losses]
    figures += [torch.nn.utils.get_total_norm(grads) for grads in by_pieces.values()]
    on_host = torch.stack([f.to(figures[-1].device) for f in figures]).tolist() if figures else []
    squares = 0.0
    for (count, grads), norm in zip(by_pieces.items(), on_host[len(losses) :], strict=True):
        if norm == math.inf:  # squares can overflow where no gradient does
            norm = math.hypot(*map(_wide_norm, grads))
        squares += norm * norm * count
    loss, squares = ranks.total(sum(on_host[: len(losses)], 0.0), squares)
    return loss / ranks.size, math.sqrt(squares / ranks.size)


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
            groups.setdefault((grad.device, grad.dtype, grad.layout), []).append(local(grad))
    for grads in groups.values():
        torch._foreach_mul_(grads, factor)


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Return what `clip_grad_norm_` would multiply by."""
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def discard(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@torch.no_grad()
def copy(parameters: Iterable[Tensor]) -> Stash:
    """Copy the gradients out of reach of a backward that may fail.

    The originals must stay in place for it: DDP averages whatever it finds there.
    """
    return [(p, p.grad.clone()) for p in parameters if p.grad is not None]


@torch.no_grad()
def put_back(stash: Stash, factor: float = 1.0) -> None:
    for parameter, grad in stash:
        parameter.grad = grad * factor
