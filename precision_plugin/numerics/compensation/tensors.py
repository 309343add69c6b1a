"""Make whole weights fp32 for a moment, for an optimizer that we know little about."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base import nested
from precision_plugin.base.parallel import Shard, is_sharded, local
from precision_plugin.numerics.compensation import rounding
from precision_plugin.numerics.compensation.state import REMAINDER, KeepsInBf16, remainder_of
from precision_plugin.numerics.finite import is_plain


@contextmanager
def widened(
    optimizer: Optimizer,
    weights: Sequence[Tensor],
    dithers: Mapping[int, int],
    keeps_in_bf16: KeepsInBf16,
) -> Iterator[None]:
    """Inside, `weights`, their gradients and their state are fp32. They are then rounded back."""
    # An optimizer that wraps others, such as Lookahead, may leave the state to them.
    inner = [each for each in _members(vars(optimizer)) if isinstance(each, Optimizer)]
    tables = list({id(each.state): each.state for each in (optimizer, *inner)}.values())
    with ExitStack() as stack:
        for weight in weights:
            dither = dithers[id(weight)]
            stack.enter_context(_wide_weight(weight, optimizer.state, dither))
            for table in tables:
                stack.enter_context(_wide_state(weight, table, dither, keeps_in_bf16))
        yield


def _members(attributes: Mapping[str, Any]) -> Iterator[Any]:
    for name, value in attributes.items():
        yield value
        if name != "state":
            yield from (member for _, member in nested.items(value))


@contextmanager
def _wide_weight(weight: Tensor, table: Any, dither: int) -> Iterator[None]:
    state = table.get(weight, {})
    remainder = remainder_of(weight, state)
    own = local(weight).detach()
    other = rounding.widen_weight(own, local(remainder))
    other = shard.around(other) if (shard := Shard.of(weight)) else other
    other.requires_grad_(weight.requires_grad)
    other.grad = None if weight.grad is None else weight.grad.float()
    state.pop(REMAINDER, None)  # optimizers make their state when they find it empty
    _swap(weight, other)
    try:
        yield
    finally:
        _swap(weight, other)
        other.grad = None
        rounding.round_weight(local(other).detach(), own, local(remainder), dither)
        table.setdefault(weight, {})[REMAINDER] = remainder


def _swap(first: Any, second: Any) -> None:
    """Exchange the tensors behind two Python objects.

    The optimizer must find the same object, since it may be a key in tables of its own. Setting
    `.data` to another dtype would drop the gradient accumulator that DDP's all-reduce hangs on,
    and `torch.utils.swap_tensors` would disable it.
    """
    torch._C._swap_tensor_impl(first, second)
    for slot in ("_local_tensor", "_spec") if is_sharded(first) else ():
        theirs = getattr(second, slot)
        setattr(second, slot, getattr(first, slot))
        setattr(first, slot, theirs)


@contextmanager
def _wide_state(
    weight: Tensor, table: Any, dither: int, keeps_in_bf16: KeepsInBf16
) -> Iterator[None]:
    before = dict(table.get(weight, {}))
    for key, value in before.items():
        table[weight][key] = nested.map_tensors(_widen, value)
    try:
        yield
    finally:
        state = table.get(weight, {})
        for key, value in state.items():
            if _is_dense(value, torch.float32) and keeps_in_bf16(key, value, weight):
                narrow: Any = before.get(key)
                if not (_is_dense(narrow, torch.bfloat16) and narrow.shape == value.shape):
                    narrow = torch.empty_like(value, dtype=torch.bfloat16)
                # A copy, since the optimizer may have stored the weight itself.
                rounding.round_state(local(value).detach().clone(), local(narrow), dither)
                state[key] = narrow


def _widen(tensor: Tensor) -> Tensor:
    is_bf16 = tensor.dtype == torch.bfloat16
    return tensor.float() if is_bf16 and (is_plain(local(tensor)) or tensor.is_sparse) else tensor


def _is_dense(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype and is_plain(local(value))
