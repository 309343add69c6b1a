"""Fabric: a loop that the user owns, with Fabric's calls routed to it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard
from precision_plugin.integrations.lightning import compat
from precision_plugin.model import ROOT, ModelTree
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import autocast, cast
from precision_plugin.ranks import ALONE
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings
from precision_plugin.stepping import admission
from precision_plugin.stepping.choice import Choice
from precision_plugin.stepping.step import StepResult
from precision_plugin.stepping.supervisor import Supervisor

_LOG_EVERY = 50


def attach_to_fabric(namespace: compat.Namespace, fabric: Any, settings: Settings) -> Any:
    """Give `fabric` a precision plugin of its own namespace, and return that."""
    bases = FabricPrecision, namespace.from_fabric("plugins.Precision")
    plugin = type("SafeMixedPrecision", bases, {})(fabric, settings)
    compat.set_fabric_plugin(fabric, plugin)
    setup_module, setup_optimizer = fabric.strategy.setup_module, fabric.strategy.setup_optimizer
    fabric.strategy.setup_module = lambda given: plugin.add_wrapped(setup_module(given))
    fabric.strategy.setup_optimizer = lambda given: plugin.add_optimizer(setup_optimizer(given))
    return plugin


class FabricPrecision:
    """Models and optimizers arrive one by one, so the run is brought up to date on first use."""

    def __init__(self, fabric: Any, settings: Settings) -> None:
        self._fabric, self._settings = fabric, settings
        self._log = IncidentLog()
        self._models: dict[str, nn.Module] = {}
        self._wrapped: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._guard: Guard | None = None
        self._stale = True
        self._incidents_logged = 0

    @property
    def guard(self) -> Guard:
        if not self._models:
            raise PrecisionError("There is no guard until fabric.setup() has been given a model.")
        if self._guard is None:
            self._guard = Guard._over(Supervisor(self._models, self._settings, self._log))
        if self._stale:
            self._guard._run.tree.roots.update(self._models)
            self._guard._run.tree.outer = self._wrapped
            self._guard._run.adopt(self._optimizers)
            self._stale = False
        return self._guard

    @property
    def precision(self) -> str:
        return compat.precision_name(self._guard.dtype if self._guard else self._settings.dtype)

    def convert_module(self, module: nn.Module) -> nn.Module:
        admission.make_masters(ModelTree(module), self._settings, self._log)
        if module not in self._models.values():
            self._models[f"model_{len(self._models) + 1}" if self._models else ROOT] = module
            self._stale = True
        return module

    def add_wrapped(self, module: nn.Module) -> nn.Module:
        """The run starts here, where all ranks are sure to be."""
        self._wrapped.append(module)
        self._stale = True
        if self._fabric.world_size > 1:
            _ = self.guard
        return module

    def add_optimizer(self, optimizer: Optimizer) -> Optimizer:
        admission.check_optimizer(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self._stale = True
        return optimizer

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._models:
            return self.guard.autocast()
        device = self._fabric.device
        return autocast(device.type, Choice(self._settings, [device], ALONE).dtype)

    def convert_output(self, data: Any) -> Any:
        """As stock Fabric does. Its cast of the inputs to half is left out: it only loses range."""
        return cast(data, HALF, torch.get_default_dtype())

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self.guard.backward(tensor, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Any = None, **kwargs: Any
    ) -> StepResult:
        if closure is not None:
            closure()
        run = self.guard._run
        result = self.guard._loop.step(lambda: optimizer.step(**kwargs), optimizer=optimizer)
        incidents = self._log.counts.total()
        if incidents != self._incidents_logged or run.step % _LOG_EVERY == 1:
            self._incidents_logged = incidents
            self._fabric.log_dict(run.figures(), step=run.step - 1)
        return result

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)
