"""Measure, scale and set aside gradients."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin.base.parallel import is_sharded, local, pieces
from precision_plugin.base.ranks import ALONE, Ranks

Stash = list[tuple[Tensor, Tensor]]
"""Copies of gradients, as (parameter, gradient)."""

Fingerprint = list[tuple[int, int, object]]

LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""

_WORTH_A_DOT = 2**13
_SAFELY_BELOW = 0.99


class GradientShard(NamedTuple):
    """This rank's piece of a gradient that a framework keeps in a buffer of its own."""

    grad: Tensor
    pieces: int
    """How many different pieces the ranks hold."""


HasGradient = Tensor | GradientShard


def read(
    ranks: Ranks, losses: Sequence[Tensor], parameters: Iterable[HasGradient] = ()
) -> tuple[float, float]:
    """Return the sum of `losses` and the norm of the gradients, in one host read.

    The loss is the mean over the ranks. The norm is finite exactly when every gradient is, on
    every rank.
    """
    by_pieces = _by_pieces(parameters)
    figures = [widened(loss.reshape(()) if loss.ndim else loss) for loss in losses]
    for grads in by_pieces.values():
        figures += _norms(grads)
    on_host = iter(_stacked(figures).tolist() if figures else ())
    loss, squares = sum(islice(on_host, len(losses)), 0.0), 0.0
    for count, grads in by_pieces.items():
        own = sum(norm * norm for norm in islice(on_host, len(grads)))
        if own == math.inf:  # squares can overflow where no gradient does
            own = sum(norm * norm for norm in map(_wide_norm, grads))
        squares += own * count
    loss, squares = ranks.all_reduce_sum(loss, squares)
    return loss / ranks.size, math.sqrt(squares / ranks.size)


def widened(loss: Tensor) -> Tensor:
    return loss.float() if loss.element_size() < 4 else loss


def _by_pieces(parameters: Iterable[HasGradient]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            count = parameter.pieces if isinstance(parameter, GradientShard) else pieces(grad)
            found.setdefault(count, []).append(values)
    return found


def _norms(grads: Iterable[Tensor]) -> list[Tensor]:
    """One multi-tensor kernel for each dtype on a GPU. On a CPU, `dot` is the faster way."""
    norms: list[Tensor] = []
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        large = grad.is_cpu and grad.numel() >= _WORTH_A_DOT
        if large and grad.dtype == torch.float32 and grad.is_contiguous():
            norms.append(grad.view(-1).dot(grad.view(-1)).sqrt())
        else:
            groups.setdefault((grad.device, grad.dtype), []).append(grad)
    for (device, dtype), group in groups.items():
        # bf16 has the range already, and a CPU takes six times as long to widen it.
        widen = dtype == torch.float16 or (dtype == torch.bfloat16 and device.type != "cpu")
        norms += torch._foreach_norm(group, 2, torch.float32 if widen else None)
    return norms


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


def unscale_and_clip_factor(
    parameters: Sequence[Tensor],
    norm: float,
    max_norm: float | None,
    scale: float = 1.0,
    is_stale: bool = False,
) -> float | Tensor:
    """Return the one multiplier that gives the bits of unscaling and then `clip_grad_norm_`.

    `norm` is ours, of the unscaled gradients. It differs from torch's in the last bits, so it can
    only rule clipping out. Dividing by a power of two is exact, and so may be done in any order.
    Pass `is_stale` if the gradients may have been edited since it was read.
    """
    if max_norm is None or (is_safely_below(norm, max_norm) and not is_stale):
        return 1 / scale
    grads = [grad for each in parameters if (grad := each.grad) is not None]
    if not _torch_can_measure(grads, norm * scale):
        norm = read(ALONE, (), parameters)[1] / scale if is_stale else norm
        return min(1.0, max_norm / (norm + 1e-6)) / scale
    if math.frexp(scale)[0] != 0.5:
        multiply(parameters, 1 / scale)
        scale = 1.0
    total: Any = torch.nn.utils.get_total_norm(grads)
    total = total.full_tensor() if is_sharded(total) else total
    factor: Tensor = (max_norm / (total / scale + 1e-6)).clamp(max=1.0) / scale
    return factor


def is_safely_below(norm: float, max_norm: float) -> bool:
    return norm + 1e-6 < _SAFELY_BELOW * max_norm


def _torch_can_measure(grads: list[Tensor], scaled_norm: float) -> bool:
    """It fails on sparse gradients and on several meshes, and its norm may overflow."""
    meshes = {getattr(grad, "device_mesh", None) for grad in grads}
    awkward = any(grad.is_sparse or grad.dtype == torch.float16 for grad in grads)
    return len(meshes) == 1 and not awkward and scaled_norm < LARGEST_NORM


def fingerprint(parameters: Iterable[Tensor]) -> Fingerprint:
    """This changes when a gradient is replaced or edited, except through `.data`.

    A new tensor can get the id of a dead one, but not that of its weak reference, which is kept.
    """
    grads = (grad for p in parameters if (grad := p.grad) is not None)
    return [(id(link := weakref.ref(grad)), grad._version, link) for grad in grads]


def discard(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def fill_with_nan(parameters: Iterable[Tensor]) -> None:
    """Stand in for non-finite gradients that replays have discarded. The user may look at them."""
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, math.nan)


@contextmanager
def set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Hide the gradients for the length of the block, and drop any that it makes."""
    held = [(parameter, parameter.grad) for parameter in parameters if parameter.requires_grad]
    discard(parameter for parameter, _ in held)
    try:
        yield
    finally:
        for parameter, grad in held:
            parameter.grad = grad


@contextmanager
def on_host(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Like `set_aside`, but the gradients wait in host memory, to leave room for new ones."""
    held = [(p, None if p.grad is None else _to_host(p.grad)) for p in parameters]
    discard(parameter for parameter, _ in held)
    try:
        yield
    finally:
        for parameter, saved in held:
            parameter.grad = None if saved is None else saved()


def _to_host(grad: Tensor) -> Callable[[], Tensor]:
    """A copy in any case, since DDP may have made `grad` a view of a bucket that it will reuse."""
    return partial(host_copy(grad).to, grad.device)


def host_copy(tensor: Tensor) -> Tensor:
    """A sharded tensor cannot leave its device, and so is copied there."""
    tensor = tensor.detach()
    return tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True)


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
