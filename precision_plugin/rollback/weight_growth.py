"""How much the weights have grown. Updates that are far too large inflate every layer at once."""

import math
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.numerics.finite import can_overflow, is_plain
from precision_plugin.rollback.training_state import TrainingState

Norms = dict[str, float]


def weight_norms(state: TrainingState, tensors: Mapping[str, Tensor]) -> Norms:
    """Return the norm of each optimized matrix in `tensors`, the same on every rank.

    A replicated tensor has the same norm whether every rank passes it or only one does.
    """
    optimized = set(state.optimized())
    weights = {name: weight for name, weight in state.trained.items() if weight in optimized}
    names = [name for name, weight in weights.items() if weight.ndim > 1] or list(weights)
    pieces = {name: local(tensors[name]).detach() for name in names if name in tensors}
    norms = {
        name: torch.linalg.vector_norm(piece, dtype=torch.promote_types(piece.dtype, torch.float32))
        for name, piece in pieces.items()
        if can_overflow(piece) and is_plain(piece)
    }
    on_one_device = [norm.to(state.tree.device) for norm in norms.values()]
    own = dict(zip(norms, torch.stack(on_one_device).tolist() if norms else [], strict=True))
    by_rank = state.ranks.gather(own)
    return {name: max(each.get(name, 0.0) for each in by_rank) for name in set().union(*by_rank)}


def growth(before: Norms, after: Norms) -> float:
    """Return the median over the matrices of `norm(after) / norm(before)`.

    The median leaves out the few that grow from next to nothing, such as a LoRA's second matrix.
    """
    ratios = [after[name] / norm for name, norm in before.items() if norm > 0 and name in after]
    return statistics.median_low([r for r in ratios if not math.isnan(r)] or [1.0])


def greatest_growth(state: TrainingState, before: Norms, after: Norms) -> float:
    """Return the most that any one matrix has grown, from no less than the usual size of a value.

    That floor leaves out one that was next to nothing.
    """
    roots = {name: math.sqrt(max(state.trained[name].numel(), 1)) for name in before.keys() & after}
    sizes = {name: before[name] / root for name, root in roots.items()}
    usual = statistics.median_low([size for size in sizes.values() if size > 0] or [1.0])
    ratios = [after[name] / root / max(sizes[name], usual) for name, root in roots.items()]
    return max((ratio for ratio in ratios if not math.isnan(ratio)), default=1.0)
