"""Heal the calls of a half-precision auxiliary model that the run's autocast does not reach.

A teacher that a Trainer holds is called with autocast off, and so is `vae.encode` on a prepared
VAE. Such a call goes to the run's own healer, and keeps the state that it would have had in stock.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import (
    call_impl,
    in_backward,
)
from precision_plugin.calls.gate import CallGate, Proceed, is_free
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.numerics.wrappers import ALL_HALF, autocast, in_mixed_precision
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.serving.served_precision import needs_autocast
from precision_plugin.serving.weights import MainWeight


def attach(patches: Patches, model: nn.Module, loop: UserLoop) -> None:
    """Call once the run has `model`. A module that has an entry already keeps that."""
    gate = CallGate(_FrozenCalls(loop, MainWeight(model, most=1)), patches)
    patches.on_close(gate.close)
    for module in model.modules():
        if is_free(module) and module in loop.run.tree.names:
            gate.route(module)


class _FrozenCalls:
    """Takes the calls of one model's modules."""

    def __init__(self, loop: UserLoop, weight: MainWeight) -> None:
        self._loop, self._weight = loop, weight
        self._functions: dict[nn.Module, FunctionCall] = {}

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        return (self.take_compiled(module, module) or proceed)(*args, **kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        if torch.compiler.is_compiling():
            return None
        if in_mixed_precision(self._loop.run.tree.device.type) or self._weight.half_dtype is None:
            return None
        if wrapper not in self._functions:
            function = partial(self._call, module, wrapper)
            self._functions[wrapper] = FunctionCall(
                self._loop, wrapper, function, in_autocast=False
            )
        call = self._functions[wrapper]
        return call.function if in_backward() or is_replaying() else call.watched

    def _call(self, module: nn.Module, wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """While nothing in it is promoted, autocast stays off."""
        regions, half = self._loop.run.regions, self._weight.half_dtype
        wide = half is not None and needs_autocast(regions, module, (args, kwargs))
        with autocast(regions.tree.device.type, half if half and wide else ALL_HALF):
            return call_impl(wrapper)(*args, **kwargs)
