"""Constants that a model picks by dtype, and what an fp32 run would have used in their place.

The shadow follows the half run's Python code, so left alone it would add the same
`finfo(x.dtype).eps` and apply the same `if x.dtype == torch.float16: clamp`. Here it guesses which
scalars came from the dtype. A wrong guess promotes nothing: a fixed constant is still there when
the module runs in fp32, so the replay shows no repair.
"""

import math
from types import CodeType
from typing import Any

import torch

_FP32 = torch.finfo(torch.float32)
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max"})
_TAKE_AN_EPSILON = _CLAMPS | {
    *("add", "sub", "rsub", "native_layer_norm", "native_group_norm", "_fused_rms_norm"),
}
_FILLS = frozenset({"full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill"})
_HALF_NAMES = frozenset({"float16", "bfloat16", "half", "finfo"})
_CASTING_NAMES = frozenset({"to", "type", "type_as", "half", "bfloat16"})
_RANGE_LIMIT = 256
"""A clamp to this or more, in code that looks at the dtype, is there to prevent an overflow."""


def looks_at_dtype(code: CodeType | None) -> bool:
    """Whether a function may branch on a half dtype, or take constants from it."""
    names = code.co_names if code else ()
    return "dtype" in names and not _HALF_NAMES.isdisjoint(names)


def may_cast(code: CodeType | None) -> bool:
    """Whether a function has casts of its own. Those in any other are autocast's."""
    return code is not None and not _CASTING_NAMES.isdisjoint(code.co_names)


def as_in_fp32(
    op: str, args: tuple[Any, ...], code: CodeType | None, dtype: torch.dtype
) -> tuple[Any, ...]:
    """Replace the scalars that seem to come from `dtype`. If there are none, return `args`."""
    if not (op in _TAKE_AN_EPSILON or (op in _FILLS and looks_at_dtype(code))):
        return args
    replaced = tuple(
        _counterpart(op, each, code, dtype) if type(each) in (float, int) else each for each in args
    )
    return args if all(new is old for new, old in zip(replaced, args, strict=True)) else replaced


def _counterpart(op: str, value: float, code: CodeType | None, dtype: torch.dtype) -> float:
    half, size = torch.finfo(dtype), abs(value)
    if op in _CLAMPS and _RANGE_LIMIT <= size < _FP32.max and looks_at_dtype(code):
        return math.copysign(_FP32.max, value)
    if size == half.tiny and dtype == torch.float16:
        return math.copysign(_FP32.tiny, value)
    is_multiple = 0 < size < 0.1 and (size / half.eps).is_integer()
    if size == half.eps or (is_multiple and code is not None and "finfo" in code.co_names):
        return value / half.eps * _FP32.eps
    return value
