"""Measure, scale and set aside gradients."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from precision_plugin.base.parallel import is_sharded, local, pieces
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.base.torch_internals import without_autocast

Stash = list[tuple[Tensor, Tensor]]
"""Copies of gradients, as (parameter, gradient)."""

Groups = list[list[Tensor]]
"""Gradients, sorted by device and dtype."""

Fingerprint = tuple[list[int], list[int], Sequence[object]]
NO_GRADIENTS: Fingerprint = [], [], []

LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""

_SMALL = 2**13
_SAFELY_BELOW = 0.99

_grad_of, _device_of = attrgetter("grad"), attrgetter("device")
_is_sparse, _version_of = attrgetter("is_sparse"), attrgetter("_version")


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
    with without_autocast():
        norms = {count: _norms(groups) for count, groups in by_pieces.items()}
    on_host = iter(to_floats([*map(_as_figure, losses), *chain.from_iterable(norms.values())]))
    loss, squares = sum(islice(on_host, len(losses)), 0.0), 0.0
    for count, figures in norms.items():
        own = sum([norm * norm for norm in islice(on_host, len(figures))])
        if own == math.inf:  # squares can overflow where no gradient does
            grads = chain.from_iterable(by_pieces[count])
            own = sum(norm * norm for norm in map(_wide_norm, grads))
        squares += own * count
    return _over_ranks(ranks, loss, squares)


def read_for_clipping(
    ranks: Ranks, losses: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[float, float, Tensor | None]:
    """As `read`, but in the way of `clip_grad_norm_`, whose norm is returned too if it can be.

    Clipping then needs no second pass. On a CPU this way is the slower, so use it only then.
    """
    groups = _plain_groups(_gradients_of(parameters))
    if groups is not None and len(groups) == 1 and groups[0][0].dtype == torch.float32:
        total = _torchs_norm_of_one_group(groups[0])
        *each_loss, norm = to_floats([*map(_as_figure, losses), total])
        if norm != math.inf:  # or only the squares may have overflowed
            return *_over_ranks(ranks, sum(each_loss, 0.0), norm * norm), total
    return *read(ranks, losses, parameters), None


def widened(loss: Tensor) -> Tensor:
    return loss.float() if loss.element_size() < 4 else loss


def _over_ranks(ranks: Ranks, loss: float, squares: float) -> tuple[float, float]:
    if ranks.size > 1:
        loss, squares = ranks.all_reduce_sum(loss, squares)
    return loss / ranks.size, math.sqrt(squares / ranks.size)


def _as_figure(loss: Tensor) -> Tensor:
    return widened(loss.reshape(()) if loss.ndim else loss)


def _gradients_of(parameters: Iterable[HasGradient]) -> list[Tensor]:
    return [grad for grad in map(_grad_of, parameters) if grad is not None]


def _plain_groups(grads: list[Tensor]) -> Groups | None:
    """Sort them with no Python for each, or return None if one is sparse or sharded."""
    if not grads:
        return []
    if set(map(type, grads)) != {Tensor} or any(map(_is_sparse, grads)):
        return None
    found: Any = torch._C._group_tensors_by_device_and_dtype([grads], False)  # type: ignore[list-item]
    return [lists[0] for lists, _ in found.values()]


def _by_pieces(parameters: Iterable[HasGradient]) -> dict[int, Groups]:
    """Sort this rank's values by how many different pieces the ranks hold of each gradient."""
    parameters = list(parameters)
    in_place = GradientShard not in set(map(type, parameters))
    if in_place and (groups := _plain_groups(_gradients_of(parameters))) is not None:
        return {1: groups}
    found: dict[int, dict[object, list[Tensor]]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            count = parameter.pieces if isinstance(parameter, GradientShard) else pieces(grad)
            found.setdefault(count, {}).setdefault((values.device, values.dtype), []).append(values)
    return {count: list(by_kind.values()) for count, by_kind in found.items()}


def _norms(groups: Groups) -> list[Tensor]:
    """Return norms whose squares add up to those of all the gradients."""
    norms: list[Tensor] = []
    for group in groups:
        dtype, on_cpu = group[0].dtype, group[0].is_cpu
        # bf16 has the range already, and a CPU takes six times as long to widen it.
        widen = dtype == torch.float16 or (dtype == torch.bfloat16 and not on_cpu)
        if on_cpu:
            group = _with_small_ones_joined(group)
        if on_cpu and dtype == torch.float32:
            norms += map(_norm_on_cpu, group)
        else:
            norms += torch._foreach_norm(group, 2, torch.float32 if widen else None)
    return norms


def _with_small_ones_joined(grads: list[Tensor]) -> list[Tensor]:
    """A CPU has no kernel for many tensors, and copies a small one sooner than it calls an op."""
    if max(map(Tensor.numel, grads)) < _SMALL:
        return [_flatten_dense_tensors(grads)]
    small = [grad for grad in grads if grad.numel() < _SMALL]
    large = [grad for grad in grads if grad.numel() >= _SMALL]
    return [*large, _flatten_dense_tensors(small)] if small else large


def _norm_on_cpu(grad: Tensor) -> Tensor:
    if grad.numel() >= _SMALL and grad.is_contiguous():
        return grad.view(-1).dot(grad.view(-1)).sqrt()  # faster than any norm
    norm: Tensor = torch.linalg.vector_norm(grad)
    return norm


def to_floats(figures: list[Tensor]) -> list[float]:
    """This is the wait for the device."""
    if not figures:
        return []
    if len(set(map(_device_of, figures))) > 1:
        figures = [each.to(figures[-1].device) for each in figures]
    with without_autocast():
        return torch.stack(figures).tolist()


def _wide_norm(grad: Tensor) -> float:
    peak = float(grad.abs().max()) if grad.numel() else 0.0
    return peak * float((grad / peak).abs().float().norm()) if 0 < peak < math.inf else peak


def is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def multiply(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients in place. One pass serves to unscale and to clip."""
    if is_one(factor):
        return
    grads = _gradients_of(parameters)
    if (groups := _plain_groups(grads)) is None:
        by_kind: dict[object, list[Tensor]] = {}
        for grad in grads:
            by_kind.setdefault((grad.device, grad.dtype, grad.layout), []).append(local(grad))
        groups = list(by_kind.values())
    with torch.no_grad():
        for group in groups:
            torch._foreach_mul_(group, _as_operand(factor, like=group[0]))


def _as_operand(factor: float | Tensor, like: Tensor) -> Any:
    if isinstance(factor, Tensor):
        return factor.to(like.device)
    # A CPU would make a tensor of the number anew for each gradient, which takes most of its time.
    is_quicker = like.is_cpu and like.dtype == torch.float32 and not like.is_sparse
    return torch.tensor(factor, dtype=like.dtype, device="cpu") if is_quicker else factor


def unscale_and_clip_factor(
    parameters: Sequence[Tensor],
    norm: float,
    max_norm: float | None,
    scale: float = 1.0,
    is_stale: bool = False,
    torchs_norm: Tensor | None = None,
) -> float | Tensor:
    """Return the one multiplier that gives the bits of unscaling and then `clip_grad_norm_`.

    Dividing by a power of two is exact, and so may be done in any order.

    Args:
        norm: Ours, of the unscaled gradients. It differs from torch's in the last bits, so it can
            only rule clipping out.
        is_stale: Whether the gradients may have been edited since `norm` was read.
        torchs_norm: From `read_for_clipping`, of the gradients as they are.
    """
    if max_norm is None or (is_safely_below(norm, max_norm) and not is_stale):
        return 1 / scale
    is_exact = math.frexp(scale)[0] == 0.5
    if torchs_norm is None or not is_exact or norm * scale >= LARGEST_NORM:
        measure = _torchs_way_to_measure(_gradients_of(parameters))
        if measure is None or norm * scale >= LARGEST_NORM:
            norm = read(ALONE, (), parameters)[1] / scale if is_stale else norm
            return min(1.0, max_norm / (norm + 1e-6)) / scale
        if not is_exact:
            multiply(parameters, 1 / scale)
            scale = 1.0
        torchs_norm = measure()
    unscaled = torchs_norm if scale == 1 else torchs_norm / scale
    factor: Tensor = (max_norm / (unscaled + 1e-6)).clamp(max=1.0)
    return factor if scale == 1 else factor / scale


def is_safely_below(norm: float, max_norm: float) -> bool:
    return norm + 1e-6 < _SAFELY_BELOW * max_norm


def _torchs_way_to_measure(grads: list[Tensor]) -> Callable[[], Tensor] | None:
    """It fails on sparse gradients and on several meshes, and in fp16 its norm may overflow."""
    groups = _plain_groups(grads)
    if groups is not None and len(groups) == 1 and grads[0].dtype != torch.float16:
        return partial(_torchs_norm_of_one_group, grads)
    meshes = {getattr(grad, "device_mesh", None) for grad in grads}
    if len(meshes) != 1 or any(grad.is_sparse or grad.dtype == torch.float16 for grad in grads):
        return None

    def measure() -> Tensor:
        total: Any = torch.nn.utils.get_total_norm(grads)
        whole: Tensor = total.full_tensor() if is_sharded(total) else total
        return whole

    return measure


def _torchs_norm_of_one_group(grads: list[Tensor]) -> Tensor:
    """The ops of `get_total_norm`, without the half of its time that goes on sorting."""
    with torch.no_grad(), without_autocast():
        total: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, 2.0)), 2.0)
    return total


def fingerprint(parameters: Iterable[Tensor]) -> Fingerprint:
    """This changes when a gradient is replaced or edited, except through `.data`.

    A new tensor can get the id of a dead one, but not that of its weak reference, which is kept.
    """
    grads = _gradients_of(parameters)
    links = list(map(weakref.ref, grads))
    return list(map(id, links)), list(map(_version_of, grads)), links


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
