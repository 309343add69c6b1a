"""Fabric: a loop that the user owns, with Fabric's calls routed to it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard
from precision_plugin.integrations.assembly import Assembly
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.patching import shadow
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import autocast, cast
from precision_plugin.ranks import ALONE
from precision_plugin.settings import Settings
from precision_plugin.stepping.choice import Choice
from precision_plugin.stepping.step import StepResult

_LOG_EVERY = 50


def attach_to_fabric(namespace: compat.Namespace, fabric: Any, settings: Settings) -> Any:
    """Give `fabric` a precision plugin of its own namespace, and return that."""
    bases = FabricPrecision, namespace.from_fabric("plugins.Precision")
    plugin = type("SafeMixedPrecision", bases, {})(fabric, settings)
    compat.set_fabric_plugin(fabric, plugin)

    def add(method: Callable[..., None], set_up: Callable[[Any], Any], given: Any) -> Any:
        method(plugin.assemble(), ready := set_up(given))
        return ready

    shadow(ExitStack(), fabric.strategy, "setup_module", partial(add, Assembly.add_model))
    shadow(ExitStack(), fabric.strategy, "setup_optimizer", partial(add, Assembly.add_optimizer))
    shadow(ExitStack(), fabric, "clip_gradients", plugin.clip)
    return plugin


class FabricPrecision:
    def __init__(self, fabric: Any, settings: Settings) -> None:
        self._fabric, self._settings = fabric, settings
        self._assembly: Assembly | None = None
        self._incidents_logged = 0

    @property
    def guard(self) -> Guard:
        if self._assembly is None:
            raise PrecisionError("There is no guard until fabric.setup() has been given a model.")
        return self._assembly.guard

    @property
    def precision(self) -> str:
        return compat.precision_name(self.guard.dtype if self._assembly else self._settings.dtype)

    def assemble(self) -> Assembly:
        """The run starts in `fabric.setup`, where the ranks have been launched."""
        self._assembly = self._assembly or Assembly(self._settings, self._fabric.device)
        return self._assembly

    def convert_module(self, module: nn.Module) -> nn.Module:
        self.assemble().upcast(module)
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._assembly is not None:
            return self.guard.autocast()
        device = self._fabric.device
        return autocast(device.type, Choice(self._settings, [device], ALONE).dtype)

    def convert_output(self, data: Any) -> Any:
        """As stock Fabric does. Its cast of the inputs to half is left out: it only loses range."""
        return cast(data, HALF, torch.get_default_dtype())

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self.guard.backward(tensor, *args, **kwargs)

    def clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.guard._loop.clip(original, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Any = None, **kwargs: Any
    ) -> StepResult:
        if closure is not None:
            closure()
        run = self.guard._run
        result = self.guard._loop.step(lambda: optimizer.step(**kwargs), optimizer=optimizer)
        incidents = run.log.counts.total()
        if incidents != self._incidents_logged or run.step % _LOG_EVERY == 1:
            self._incidents_logged = incidents
            self._fabric.log_dict(run.figures(), step=run.step - 1)
        return result

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)
