"""Override a module's own `.half()` and inner autocast."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from precision_plugin.numerics.masters import HALF


class NoHalfCasts(TorchFunctionMode):
    """Gives fp32 wherever the code asks for a half dtype, and runs each op with autocast off."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and _is_loading_a_weight():
            return func(*args, **kwargs)
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        elif isinstance(next(iter(args), None), Tensor) and func is not Tensor.view:
            args = tuple(map(_widened, args))
        if "dtype" in kwargs and func is not Tensor.view:  # a view reinterprets the bits
            kwargs = {**kwargs, "dtype": _widened(kwargs["dtype"])}
        if not torch.is_autocast_enabled(self._device_type):
            return func(*args, **kwargs)
        with torch.autocast(self._device_type, enabled=False):
            return func(*args, **kwargs)


def _is_loading_a_weight() -> bool:
    """Accelerate's offloading casts a weight to the dtype that it is stored in, which must stay."""
    if torch.compiler.is_compiling():
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "set_module_tensor_to_device" for frame, _ in frames)


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
