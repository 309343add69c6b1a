"""Read the loss and the gradients' norm in one wait for the device, and clip as torch does."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from precision_plugin.base import meshes
from precision_plugin.base.parallel import is_sharded, pieces
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.base.torch_internals import without_autocast
from precision_plugin.numerics.gradients import (
    GradientShard,
    Groups,
    HasGradient,
    gradients_of,
    multiply,
    plain_groups,
    widened,
)

LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""

_SMALL = 2**13
_SAFELY_BELOW = 0.99

_device_of = attrgetter("device")


def read(
    ranks: Ranks, losses: Sequence[Tensor], parameters: Iterable[HasGradient] = ()
) -> tuple[float, float]:
    """Return the sum of `losses` and the norm of the gradients, in one host read.

    The loss is the mean over the ranks. The norm is finite exactly when every gradient is, on
    every rank. Each shard counts once, and so does a loss that several ranks computed together.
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
    groups = plain_groups(gradients_of(parameters))
    if groups is not None and len(groups) == 1 and groups[0][0].dtype == torch.float32:
        total = _torchs_norm_of_one_group(groups[0])
        *each_loss, norm = to_floats([*map(_as_figure, losses), total])
        if norm != math.inf:  # or only the squares may have overflowed
            return *_over_ranks(ranks, sum(each_loss, 0.0), norm * norm), total
    return *read(ranks, losses, parameters), None


def _over_ranks(ranks: Ranks, loss: float, squares: float) -> tuple[float, float]:
    if ranks.size > 1:
        loss, squares = ranks.all_reduce_sum(loss, squares)
    return loss / ranks.size, math.sqrt(squares / ranks.size)


def _as_figure(loss: Tensor) -> Tensor:
    if type(loss) is not Tensor:
        loss = meshes.share_of_mean(loss)
    return widened(loss.reshape(()) if loss.ndim else loss)


def _by_pieces(parameters: Iterable[HasGradient]) -> dict[int, Groups]:
    """Sort this rank's values by how many different pieces the ranks hold of each gradient."""
    parameters = list(parameters)
    in_place = GradientShard not in set(map(type, parameters))
    if in_place and (groups := plain_groups(gradients_of(parameters))) is not None:
        return {1: groups}
    found: dict[int, dict[object, list[Tensor]]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            grad = meshes.summed(grad)
            values = grad.coalesce().values() if grad.is_sparse else meshes.own_values(grad)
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
        measure = _torchs_way_to_measure(gradients_of(parameters))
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
    groups = plain_groups(grads)
    if groups is not None and len(groups) == 1 and grads[0].dtype != torch.float16:
        return partial(_torchs_norm_of_one_group, grads)
    on_meshes = {getattr(grad, "device_mesh", None) for grad in grads}
    if len(on_meshes) != 1 or any(grad.is_sparse or grad.dtype == torch.float16 for grad in grads):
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
