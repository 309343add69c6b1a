"""Take chance and near ties out of a comparison between dtypes.

The least rounding can send a token to another expert, and one seed gives other numbers in another
dtype. Both make a large difference that is no fault. So dropout is turned off, and every later run
repeats the draws and the discrete choices of the first.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precision_plugin.diagnosis.modes import OpMode

aten = torch.ops.aten

Choices = dict[Hashable, Tensor]
"""What the first run chose, in host memory."""

_INDICES = {aten.argmax, aten.argmin}
_VALUES_AND_INDICES = {aten.topk, aten.sort, aten.max, aten.min, aten.kthvalue, aten.median}
_THRESHOLDS = {
    *(aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne, aten.sign, aten.sgn),
    *(aten.round, aten.floor, aten.ceil, aten.trunc, aten.bucketize, aten.searchsorted),
    *(aten.gt_, aten.ge_, aten.lt_, aten.le_, aten.sign_, aten.round_, aten.floor_, aten.ceil_),
}
_NEAR_TIES = 0.1
"""If more than this share lands across a threshold, as rounded positions do, it is a fault."""

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout),
}
_RATE_ARGUMENT: dict[Any, tuple[int, str]] = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}


class SameChoices(OpMode):
    """Adds to `choices` what is not in them, and repeats what is. `place` says where we are."""

    def __init__(self, choices: Choices, place: Callable[[], Hashable]) -> None:
        super().__init__()
        self._choices, self._place = choices, place
        self._seen: Counter[Hashable] = Counter()

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, op = func(*args, **kwargs), func.overloadpacket
        if isinstance(result, Tensor) and torch.Tag.nondeterministic_seeded in func.tags:
            result.copy_(self._first(op, result))
        elif not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
            pass
        elif op in _INDICES:
            result.copy_(self._first(op, result))
        elif op in _VALUES_AND_INDICES and isinstance(result, tuple) and args[0].ndim:
            values, indices = result
            indices.copy_(self._first(op, indices))
            dim = _dim(func, args, kwargs)
            along = indices if indices.ndim == args[0].ndim else indices.unsqueeze(dim)
            values.copy_(args[0].gather(dim, along).view_as(values))
        elif _is_threshold(op, args, result):
            first = self._first(op, result).to(result)
            if (first != result).sum() <= max(2, _NEAR_TIES * result.numel()):
                result.copy_(first)
        return result

    def _first(self, op: Any, made: Tensor) -> Tensor:
        kind = self._place(), op, made.shape
        self._seen[kind] += 1
        if (key := (kind, self._seen[kind])) not in self._choices:
            self._choices[key] = made.to("cpu", copy=True)
        return self._choices[key]


def _is_threshold(op: Any, args: Any, result: Any) -> bool:
    if op is aten._to_copy:
        return not (result.is_floating_point() or result.is_complex() or result.is_meta)
    # A model's own test for overflow must go on working.
    return op in _THRESHOLDS and not any(
        other is args[0] or (isinstance(other, float) and math.isinf(other)) for other in args[1:]
    )


def _dim(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    index = [argument.name for argument in func._schema.arguments].index("dim")
    return int(args[index] if index < len(args) else kwargs.get("dim", -1))


@contextmanager
def dropout_off(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Leave all else in training mode. Rates are zeroed too, for kernels that we cannot see."""
    changes: list[tuple[dict[str, Any], str, Any]] = []
    for module in modules:
        own = vars(module)
        if "Dropout" in type(module).__name__ and not own["_modules"]:
            changes.append((own, "training", False))
        changes += [(own, k, 0.0) for k, v in own.items() if type(v) is float and "dropout" in k]
    before = [own[key] for own, key, _ in changes]
    try:
        for own, key, value in changes:
            own[key] = value
        with _NoDropout():
            yield
    finally:
        for (own, key, _), value in zip(changes, before, strict=True):
            own[key] = value


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RATE_ARGUMENT:
            index, name = _RATE_ARGUMENT[func]
            if index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
            else:
                kwargs = {**kwargs, name: 0.0}
        return func(*args, **kwargs)
