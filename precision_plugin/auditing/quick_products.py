"""Quicker half products for replays on a CPU."""

from typing import Any

import torch
from torch import Tensor

from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF
from precision_plugin.replay.dispatch import OpMode, run_as_asked

aten = torch.ops.aten

_PRODUCTS = frozenset(
    {
        *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
        *(aten.convolution.default, aten.convolution_backward.default),
    }
)


def run_quickly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute a half product on a CPU in fp32 and round it once. Only replays do this.

    The half kernel does the same, with its sums in another order, and up to twenty times slower.
    """
    if func in _PRODUCTS and args[0].is_cpu and (dtype := args[0].dtype) in HALF:
        operands = [each for each in args if isinstance(each, Tensor)]
        if all(is_plain(each) and each.dtype == dtype for each in operands):
            result = func(*(a.float() if isinstance(a, Tensor) else a for a in args), **kwargs)
            if isinstance(result, Tensor):
                return result.to(dtype)
            return tuple(None if each is None else each.to(dtype) for each in result)
    return run_as_asked(func, args, kwargs)


class QuickHalfProducts(OpMode):
    """Applies `run_quickly` to a replay that is not shadowed."""

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_quickly(func, args, kwargs)
