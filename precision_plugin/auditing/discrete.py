"""Discrete choices: the shadow follows the real run's, and counts those that are clearly wrong.

The least rounding flips a near tie, which is no fault. So a top-k or argmax counts as wrong only
if, by the shadow's scores, what it picked is worse than the right pick by a good part of the gap
between the best candidates.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_RUNNERS_UP = 8
_CLEARLY_WORSE = 0.1
_NEAR_TIES = 0.1
"""If more than this share lands across a step, as rounded positions do, it is no accident."""
_ENOUGH_ROWS = 32
_ENOUGH_ELEMENTS = 8


class Tally(NamedTuple):
    """The choices of one op."""

    wrong: Tensor
    total: int
    evidence: float
    """A module is judged once this adds up to 1. A few choices can be wrong by chance."""


def selected_values(named: dict[str, Any], scores: Tensor, indices: Tensor) -> Tensor:
    """Return the shadow's scores at the indices that the real run chose."""
    dim = named.get("dim", -1)
    along = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
    return scores.gather(dim, along).view(indices.shape)


def tally_selection(
    op: str, named: dict[str, Any], scores: Tensor, indices: Tensor
) -> Tally | None:
    if op in ("kthvalue", "median") or not indices.numel():
        return None
    dim = named.get("dim", None if op.startswith("arg") else -1)
    if dim is None:
        scores, indices, dim = scores.flatten(), indices.flatten(), 0
    indices = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
    largest = named.get("descending", False) if op == "sort" else "min" not in op
    largest = named.get("largest", largest)
    count = indices.shape[dim]
    best = scores.topk(min(count + _RUNNERS_UP, scores.shape[dim]), dim, largest).values
    picked = scores.gather(dim, indices)
    if op == "topk":
        picked = picked.sort(dim, descending=largest).values  # only the set matters
    finite = best.where(best.isfinite(), best.narrow(dim, 0, 1))  # masked candidates set no gap
    gap = finite.amax(dim, keepdim=True) - finite.amin(dim, keepdim=True)
    wrong = (picked - best.narrow(dim, 0, count)).abs() > _CLEARLY_WORSE * gap
    total = indices.numel()
    rows = max(total // count, min(total, scores.numel() // _ENOUGH_ROWS))
    return Tally(wrong.sum(), total, rows / _ENOUGH_ROWS)


def tally_comparison(real: Tensor, exact: Tensor) -> Tally:
    return Tally((real != exact).sum(), real.numel(), real.numel() / _ENOUGH_ROWS)


def tally_integer_cast(real: Tensor, source: Tensor) -> Tally:
    """A whole number must survive. Any other may land on the next integer."""
    whole = source.trunc()
    wrong = (real - whole).abs() > (source != whole)
    return Tally(wrong.sum(), real.numel(), real.numel() / _ENOUGH_ELEMENTS)


def without_near_ties(real: Tensor, exact: Tensor) -> Tensor:
    """Return the shadow of a step function: the real result, unless many elements differ."""
    few = (real != exact).sum() <= max(2, _NEAR_TIES * real.numel())
    return torch.where(few, real, exact)
