"""Run the user's own op from inside a dispatch mode, as it would have run without one."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin.diagnosis.modes import OpMode
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF

aten = torch.ops.aten

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
_CALL_PRODUCTS_INSIDE = frozenset(
    {
        *("affine_grid_generator", "linalg_matrix_exp", "_trilinear"),
        *("_transformer_encoder_layer_fwd", "_native_multi_head_attention"),
    }
)
_PRODUCTS = frozenset(
    {
        *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
        *(aten.convolution.default, aten.convolution_backward.default),
    }
)


def run_as_asked(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A mode turns autocast off, which matters to an op whose kernel calls other ops."""
    if not (devices := _autocast_reaches_inside(func)):
        return func(*args, **kwargs)
    with _callers_autocast(devices):
        return func(*args, **kwargs)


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


@functools.cache
def _autocast_reaches_inside(func: Any) -> tuple[str, ...]:
    """Return the device types. An op with an autocast rule of its own runs with autocast off."""
    name = func.overloadpacket.__name__
    if func.namespace == "prim" or (func.namespace == "aten" and name not in _CALL_PRODUCTS_INSIDE):
        return ()
    ruled = "aten::bilinear" if name == "_trilinear" else func.name()
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    try:
        return tuple(device for device, key in _AUTOCAST_KEYS.items() if not has_rule(ruled, key))
    except RuntimeError:  # an op of TorchScript's, which the dispatcher does not know
        return ()


@contextmanager
def _callers_autocast(devices: tuple[str, ...]) -> Iterator[None]:
    enabled = []
    try:
        with torch.overrides.enable_reentrant_dispatch():
            enabled = [device for device in devices if torch.is_autocast_enabled(device)]
    except RuntimeError:  # the op was redispatched, so torch has no record of its caller's state
        pass
    with ExitStack() as stack:
        for device in enabled:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, True)
        yield
