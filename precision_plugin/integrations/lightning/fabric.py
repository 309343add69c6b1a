"""Fabric: a loop that the user owns, with Fabric's calls routed to it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import ALONE
from precision_plugin.guard import Guard
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import LightningAdapter
from precision_plugin.integrations.lightning.checkpoints import FabricReader
from precision_plugin.integrations.lightning.stock import placement_under
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import autocast, cast
from precision_plugin.policy.dtype_selection import DtypeSelection
from precision_plugin.training.host import Host
from precision_plugin.training.run import Run
from precision_plugin.training.step import StepResult

_LOG_EVERY = 50
_BEFORE_ERROR_IF_NONFINITE = 5
"""How many parameters of `Fabric.clip_gradients` come before that one."""


def attach_to_fabric(namespace: compat.Namespace, fabric: Any, adapter: LightningAdapter) -> None:
    """Give `fabric` a precision plugin of its own namespace, until the guard is closed."""
    bases = FabricPrecision, namespace.from_fabric("plugins.Precision")
    stock = compat.stock_without_autocast(namespace, adapter.settings.preferred)
    type("SafeMixedPrecision", bases, {})(fabric, adapter, stock)


class FabricFigures:
    """Sends the `precision/` figures to a Fabric's loggers: now and then, and at each incident."""

    def __init__(self, fabric: Any) -> None:
        self._fabric, self._incidents_logged = fabric, 0

    def log_if_due(self, run: Run) -> None:
        incidents = run.log.counts.total()
        due = incidents != self._incidents_logged or run.counters.step % _LOG_EVERY == 1
        if due and run.settings.log_metrics:
            self._incidents_logged = incidents
            self._fabric.log_dict(run.metrics(), step=run.counters.step - 1)


class FabricPrecision:
    """Mixed into Fabric's `Precision`. It acts for the `SafeMixedPrecision` that the user made."""

    def __init__(self, fabric: Any, adapter: LightningAdapter, stock: Any) -> None:
        self._fabric, self._adapter, self._stock = fabric, adapter, stock
        self._started: ModelRegistry | None = None
        self._figures = FabricFigures(fabric)
        adapter.waits_for = "fabric.setup()"
        self._patches = patches = Patches()
        compat.set_fabric_plugin(patches, fabric, self)
        patches.wrap(fabric.strategy, "setup_module", self._setup_module)
        patches.wrap(fabric.strategy, "setup_optimizer", self._setup_optimizer)
        patches.wrap(fabric, "clip_gradients", self._clip)
        self._stock_load = fabric.load
        patches.wrap(fabric, "save", self._save)
        patches.wrap(fabric, "load", self._load_state)
        patches.wrap(fabric, "load_raw", self._load)

    @property
    def guard(self) -> Guard:
        return self._adapter.guard

    @property
    def precision(self) -> str:
        if self._adapter.settings.as_found:
            return str(self._stock.precision)
        given = self._adapter.settings.dtype
        return compat.precision_name(self.guard.dtype if self._started else given)

    @property
    def _registry(self) -> ModelRegistry:
        """The run starts in `fabric.setup`, where the ranks have been launched."""
        if self._started is None:
            settings = self._adapter.settings_under(self._fabric.strategy)
            self._started = ModelRegistry(settings, self._fabric.device)
            self._started.patches.on_close(self._patches.close)
            self._adapter.follow(self._started.loop)
            run = self._started.run
            self._reader = reader = FabricReader(self._fabric, run.state, self._stock_load)
            run.bind(Host(reader=reader, checkpointed=lambda: reader.objects))
        return self._started

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._registry.upcast(
            self._stock.convert_module(module), placement_under(self._fabric.strategy)
        )
        return module

    def tensor_init_context(self) -> Any:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> Any:
        return self._stock.module_init_context()

    def convert_input(self, data: Any) -> Any:
        """Stock's cast to half is left out: nothing could bring back what it rounds away."""
        if self._adapter.settings.as_found:
            return self._stock.convert_input(data)
        return cast(data, (torch.float64,), torch.float32)  # which autocast would leave as it is

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._started is not None:
            return self.guard.autocast()
        if self._adapter.settings.as_found:
            context: AbstractContextManager[Any] = self._stock.forward_context()
            return context
        device = self._fabric.device
        return autocast(device.type, DtypeSelection(self._adapter.settings, [device], ALONE).dtype)

    def convert_output(self, data: Any) -> Any:
        if self._adapter.settings.as_found:
            return self._stock.convert_output(data)
        return cast(data, (*HALF, torch.float64), torch.get_default_dtype())

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self.guard.backward(tensor, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Any = None, **kwargs: Any
    ) -> StepResult:
        run, loop = self._registry.run, self._registry.loop
        if closure is None:
            result = loop.step(lambda: optimizer.step(**kwargs), optimizer=optimizer)
        else:
            result = loop.step_with_closure(partial(optimizer.step, **kwargs), closure, optimizer)
        self._figures.log_if_due(run)
        run.tell_listeners()
        return result

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    def _setup_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> Any:
        self._registry.add_model(wrapped := original(module))
        return wrapped

    def _setup_optimizer(self, original: Callable[[Any], Optimizer], optimizer: Any) -> Any:
        self._registry.add_optimizer(ready := original(optimizer))
        return ready

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loop = self._registry.loop
        loop.check()
        if loop.is_dropping:  # by default Fabric would end the run at gradients that nobody uses
            args, kwargs = args[:_BEFORE_ERROR_IF_NONFINITE], kwargs | {"error_if_nonfinite": False}
        return loop.clip(original, *args, **kwargs)

    def _save(
        self, original: Callable[..., None], path: Any, state: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Fabric requires every rank to call this."""
        if self._started is None:
            original(path, state, *args, **kwargs)
            return
        rollback = self._started.run.rollback
        self._started.run.before_save()
        rollback.keeper.make_way(path)
        original(path, state, *args, **kwargs)
        self._reader.vouch_for(path)
        is_whole = self._reader.note_contents(state)
        rollback.find_averages()
        rollback.keeper.note_saved(path, is_whole)

    def _load_state(
        self, original: Callable[..., Any], path: Any, state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """From a sharded checkpoint, Fabric replaces the guard in `state` and does not load it."""
        ours = {key: each for key, each in (state or {}).items() if isinstance(each, Guard)}
        remainder = self._load(original, path, state, *args, **kwargs)
        for key, guard in ours.items():
            if state[key] is not guard:
                guard.load_state_dict(state[key])
                state[key] = guard
        if self._started is not None and state:
            self._reader.vouch_for(path)
            self._started.run.after_resume(path, self._reader.note_contents(state))
        return remainder

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._started is not None:  # first, or it would forget what a guard's state brings
            self._started.run.after_load()
        remainder = original(*args, **kwargs)
        if self._started is not None:
            self._started.run.state.rescan()
        return remainder
