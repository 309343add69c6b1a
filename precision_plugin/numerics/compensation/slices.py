"""Step one of torch's elementwise optimizers on fp32 copies of a few rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.parallel import local
from precision_plugin.numerics.compensation import rounding
from precision_plugin.numerics.compensation.state import REMAINDER, remainder_of
from precision_plugin.numerics.compensation.stepping import holding_only, step_unobserved
from precision_plugin.numerics.compensation.traits import SCALARS


class _Slice(NamedTuple):
    """Some rows of this rank's part of a weight."""

    weight: Tensor
    rows: slice | EllipsisType
    size: int
    before: Mapping[str, Any]
    """The weight's state before the step. Each slice starts from the same step count."""

    def of(self, tensor: Tensor) -> Tensor:
        return local(tensor).detach()[self.rows]


def step_in_slices(
    optimizer: Optimizer, weights: Sequence[Tensor], dithers: Mapping[int, int], limit: int
) -> None:
    """Update `weights`, with at most about `limit` of their elements widened at once."""
    piece: dict[int, _Slice] = {}
    size = 0
    for weight in weights:
        for each in _cut(weight, optimizer.state[weight], limit):
            if piece and (size + each.size > limit or id(weight) in piece):
                _step(optimizer, piece, dithers)
                piece, size = {}, 0
            piece[id(weight)] = each
            size += each.size
    if piece:
        _step(optimizer, piece, dithers)


def _cut(weight: Tensor, state: dict[str, Any], limit: int) -> Iterator[_Slice]:
    state[REMAINDER] = remainder_of(weight, state)
    before = {key: value for key, value in state.items() if key != REMAINDER}
    own = local(weight)
    if own.numel() <= limit:
        yield _Slice(weight, ..., own.numel(), before)
        return
    width = own.numel() // len(own)
    count = max(limit // width, 1)
    for first in range(0, len(own), count):
        size = width * min(count, len(own) - first)
        yield _Slice(weight, slice(first, first + count), size, before)


def _step(optimizer: Optimizer, piece: Mapping[int, _Slice], dithers: Mapping[int, int]) -> None:
    wide: dict[int, Tensor] = {}
    try:
        for key, each in piece.items():
            weight = each.weight
            assert weight.grad is not None
            remainder = optimizer.state[weight][REMAINDER]
            wide[key] = rounding.widen_weight(each.of(weight), each.of(remainder))
            wide[key].grad = each.of(weight.grad).float()
            optimizer.state[wide[key]] = {k: _widen(each, k, v) for k, v in each.before.items()}
        with holding_only(optimizer, wide):
            step_unobserved(optimizer, (), {})
        for key, each in piece.items():
            wide[key].grad = None
            state = optimizer.state[each.weight]
            _round_state(each, optimizer.state[wide[key]], state, dithers[key])
            remainder = each.of(state[REMAINDER])
            rounding.round_weight(wide[key], each.of(each.weight), remainder, dithers[key])
    finally:
        for tensor in wide.values():
            optimizer.state.pop(tensor, None)


def _widen(part: _Slice, key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.clone() if key in SCALARS else part.of(value).float()


def _round_state(part: _Slice, wide: Mapping[str, Any], state: dict[str, Any], dither: int) -> None:
    for key, value in wide.items():
        if key in SCALARS or not isinstance(value, Tensor):
            state[key] = value
            continue
        if state.get(key) is None:
            state[key] = torch.zeros_like(part.weight)
        if state[key].dtype == torch.bfloat16:  # any other was fp32 already, and changed in place
            rounding.round_state(value, part.of(state[key]), dither)
