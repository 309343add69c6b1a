"""Heal the calls of a half-precision companion that the run's autocast does not reach.

A teacher that a Trainer holds is called with autocast off, and so is `vae.encode` on a prepared
VAE. Such a call goes to the run's own healer, and keeps the state that it would have had in stock.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import (
    CALL_SLOT,
    Interceptor,
    call_impl,
    intercept_late_wrappers,
)
from precision_plugin.diagnosis.sites import in_backward
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.numerics.wrappers import ALL_HALF, autocast, in_mixed_precision
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.serving.contexts import needs_autocast
from precision_plugin.serving.weights import MainWeight


def attach(patches: Patches, model: nn.Module, loop: UserLoop) -> None:
    """Call once the run has `model`. A module that has an entry already keeps that."""
    weight = MainWeight(model, most=1)
    patches.share(intercept_late_wrappers)
    for module in model.modules():
        is_free = vars(module).get(CALL_SLOT) is None
        if (
            is_free
            and module in loop.runtime.tree.names
            and not isinstance(module, torch.jit.ScriptModule)
        ):
            vars(module)[CALL_SLOT] = slot = _FrozenCall(module, loop, weight)
            patches.on_close(slot.detach)


class _FrozenCall(Interceptor):
    """Stands in for `module(...)`."""

    def __init__(self, module: nn.Module, loop: UserLoop, weight: MainWeight) -> None:
        self._module, self._weight = module, weight
        self._loop: UserLoop | None = loop
        self._functions: dict[nn.Module, FunctionCall] = {}

    def detach(self) -> None:
        self._loop = None
        if vars(self._module).get(CALL_SLOT) is self:
            del vars(self._module)[CALL_SLOT]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.outside(self._module) or call_impl(self._module))(*args, **kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        if torch.compiler.is_compiling() or (loop := self._loop) is None:
            return None
        if in_mixed_precision(loop.runtime.tree.device.type) or self._weight.half_dtype is None:
            return None
        if wrapper not in self._functions:
            run = partial(self._run, loop, wrapper)
            self._functions[wrapper] = FunctionCall(loop, wrapper, run, in_autocast=False)
        function = self._functions[wrapper]
        return function.function if in_backward() or is_replaying() else function.watched

    def _run(self, loop: UserLoop, wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """While nothing in it is promoted, autocast stays off."""
        regions, half = loop.runtime.regions, self._weight.half_dtype
        wide = half is not None and needs_autocast(regions, self._module, (args, kwargs))
        with autocast(regions.tree.device.type, half if half and wide else ALL_HALF):
            return call_impl(wrapper)(*args, **kwargs)
