"""Half matrix products at fp32's speed, on a CPU."""

from typing import Any

import torch
from torch import Tensor

from precision_plugin.diagnosis.modes import OpMode
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import cast

aten = torch.ops.aten

_PRODUCTS = {
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    aten.convolution.default,
}


class QuickProducts(OpMode):
    """A half product sums in fp32 and rounds once. So does this, but with the fp32 kernel.

    Most CPUs have no half arithmetic, and torch's fallback is up to twenty times slower.
    """

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _PRODUCTS and args[0].is_cpu and (dtype := args[0].dtype) in HALF:
            operands = [each for each in args if isinstance(each, Tensor)]
            if all(is_plain(each) and each.dtype == dtype for each in operands):
                return func(*cast(args, HALF, torch.float32), **kwargs).to(dtype)
        return func(*args, **kwargs)
