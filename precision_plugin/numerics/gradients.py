"""Measure, scale and set aside gradients."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from precision_plugin.parallel import local, pieces
from precision_plugin.ranks import Ranks

Stash = list[tuple[Tensor, Tensor]]
"""Copies of gradients, as (parameter, gradient)."""

_WORTH_A_DOT = 2**13


def read(
    ranks: Ranks, losses: Sequence[Tensor], parameters: Iterable[Tensor] = ()
) -> tuple[float, float]:
    """Return the sum of `losses` and the norm of the gradients, in one host read.

    The loss is the mean over the ranks. The norm is finite exactly when every gradient is, on
    every rank.
    """
    by_pieces = _by_pieces(parameters)
    figures = [loss.detach().reshape(()) for loss in losses]
    figures += map(_norm, by_pieces.values())
    on_host = _stacked(figures).tolist() if figures else []
    squares = 0.0
    for (count, grads), norm in zip(by_pieces.items(), on_host[len(losses) :], strict=True):
        if norm == math.inf:  # squares can overflow where no gradient does
            norm = math.hypot(*map(_wide_norm, grads))
        squares += norm * norm * count
    loss, squares = ranks.total(sum(on_host[: len(losses)], 0.0), squares)
    return loss / ranks.size, math.sqrt(squares / ranks.size)


def _by_pieces(parameters: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            found.setdefault(pieces(grad), []).append(values)
    return found


@torch.no_grad()
def _norm(grads: Iterable[Tensor]) -> Tensor:
    """One multi-tensor kernel for each dtype on a GPU. On a CPU, `dot` is the faster way."""
    norms: list[Tensor] = []
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        large = grad.is_cpu and grad.numel() >= _WORTH_A_DOT
        if large and grad.dtype == torch.float32 and grad.is_contiguous():
            norms.append(grad.view(-1).dot(grad.view(-1)).sqrt())
        else:
            groups.setdefault((grad.device, grad.dtype), []).append(grad)
    for (_, dtype), group in groups.items():
        norms += torch._foreach_norm(group, 2, torch.float32 if dtype == torch.float16 else None)
    norm: Tensor = torch.linalg.vector_norm(_stacked(norms))
    return norm


def _stacked(figures: list[Tensor]) -> Tensor:
    device = figures[-1].device
    return torch.stack([each if each.device == device else each.to(device) for each in figures])


def _wide_norm(grad: Tensor) -> float:
    peak = float(grad.abs().max()) if grad.numel() else 0.0
    return peak * float((grad / peak).abs().float().norm()) if 0 < peak < math.inf else peak


def is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def multiply(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients in place. One pass serves to unscale and to clip."""
    if is_one(factor):
        return
    groups: dict[tuple[torch.device, torch.dtype, torch.layout], list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            groups.setdefault((grad.device, grad.dtype, grad.layout), []).append(local(grad))
    with torch.no_grad():
        for (device, *_), grads in groups.items():
            torch._foreach_mul_(grads, factor.to(device) if isinstance(factor, Tensor) else factor)


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Return what `clip_grad_norm_` would multiply by."""
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def clip_factor_on_device(parameters: Iterable[Tensor], max_norm: float | None) -> float | Tensor:
    """The same with no host read, for the gradients of a single rank."""
    if max_norm is None or not (by_pieces := _by_pieces(parameters)):
        return 1.0
    norm = _norm(grad for grads in by_pieces.values() for grad in grads)
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def fingerprint(parameters: Iterable[Tensor]) -> list[tuple[int, int]]:
    """This changes when a gradient is replaced or edited, except through `.data`."""
    return [(id(grad), grad._version) for p in parameters if (grad := p.grad) is not None]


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
