"""The base of our dispatch modes, and how to run the user's own op from inside one.

A higher-order op is blamed as a whole. The branches of a `torch.cond` that needs gradients must
return tuples, or torch cannot replay it.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from precision_plugin.base import meshes


class OpMode(TorchDispatchMode):
    """A dispatch mode with one method for aten ops, and one for higher-order ops."""

    supports_higher_order_operators = True

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_opaque_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op such as `flex_attention` or `cond` has no schema, and its insides are not seen."""
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and meshes.has_wrapper(types):
            return NotImplemented  # see [Note: tensor parallelism]
        if meshes.is_inferring_shapes():
            return func(*args, **kwargs or {})
        handle = self.on_opaque_op if isinstance(func, HigherOrderOperator) else self.on_op
        return handle(func, args, kwargs or {})


_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
_CALL_PRODUCTS_INSIDE = frozenset(
    {
        *("affine_grid_generator", "linalg_matrix_exp", "_trilinear"),
        *("_transformer_encoder_layer_fwd", "_native_multi_head_attention"),
    }
)


def run_as_asked(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A mode turns autocast off, which matters to an op whose kernel calls other ops."""
    if not (devices := _autocast_reaches_inside(func)):
        return func(*args, **kwargs)
    with _callers_autocast(devices):
        return func(*args, **kwargs)


@functools.cache
def _autocast_reaches_inside(func: Any) -> tuple[str, ...]:
    """Return the device types. An op with an autocast rule of its own runs with autocast off."""
    if not hasattr(func, "overloadpacket"):  # a higher-order op, which sees to that itself
        return ()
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
