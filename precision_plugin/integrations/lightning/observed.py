"""With `observe=True`, Lightning's own precision plugin stays, and is watched."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.base.model import unwrap
from precision_plugin.base.patches import Patches
from precision_plugin.drivers.observer.loop import result_in_stock
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.guard import Guard
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import LightningAdapter
from precision_plugin.integrations.lightning.fabric import FabricFigures
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.integrations.torch_loop.steps import LoopSteps
from precision_plugin.settings import Settings
from precision_plugin.training.host import Host


def stock_plugin(plugins: Callable[[str], Any], settings: Settings, device: str) -> Any:
    """Return what Lightning makes for the dtype. On a CPU it would not make fp16's by itself."""
    if settings.dtype == torch.float32:
        return plugins("plugins.Precision")()
    scaler = None
    if settings.dtype == torch.float16:
        interval = settings.growth_interval
        scaler = torch.amp.GradScaler(device, settings.init_scale, growth_interval=interval)
    return plugins("plugins.MixedPrecision")(compat.precision_name(settings.dtype), device, scaler)


def observing(stock: Any, adapter: LightningAdapter) -> Any:
    """Return a Trainer's plugin that is `stock` in all else, down to its name in a checkpoint."""
    plugin, kind = copy.copy(stock), type(stock)
    plugin.__class__ = type(kind.__name__, (_ObservingPrecision, kind), {"_stock": kind})
    vars(plugin)["_adapter"] = adapter
    return plugin


def _observing_copy(stock: Any, settings: Settings) -> Any:
    return observing(stock, LightningAdapter(settings, {}))


class _ObservingPrecision:
    """Mixed into the class of one precision plugin of a Trainer."""

    _adapter: LightningAdapter
    _stock: type

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings and no run."""
        stock: Any = object.__new__(self._stock)
        vars(stock).update({key: each for key, each in vars(self).items() if key != "_adapter"})
        return _observing_copy, (stock, self._adapter.settings)

    @property
    def guard(self) -> Guard:
        return self._adapter.guard

    def connect(self, model: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> Any:
        module: Any = unwrap(model)
        trainer, adapter = module.trainer, self._adapter
        adapter.patches.close()
        adapter.join(module)
        with adapter.patches.undone_on_error():
            adapter.bind(trainer, Host(wrappers=[model], roots_are_replayable=model is module))
            adapter.run.rescan_model()
            if trainer.state.fn == "fit":
                self._watch_fit(trainer, [o for o in optimizers if not compat.is_placeholder(o)])
        return super().connect(model, optimizers, schedulers)  # type: ignore[misc]

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Ours is inside stock's, and differs from it only in a replay that has promotions."""
        assert self._adapter.loop is not None
        with super().forward_context(), self._adapter.loop.autocast():  # type: ignore[misc]
            yield

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with super().forward_context(), self._adapter.watch_calls():  # type: ignore[misc]
            yield

    def teardown(self) -> None:
        self._adapter.teardown()
        super().teardown()  # type: ignore[misc]

    def _watch_fit(self, trainer: Any, optimizers: list[Optimizer]) -> None:
        loop, patches, strategy = self._adapter.loop, self._adapter.patches, trainer.strategy
        assert loop is not None
        loop.run.set_optimizers(optimizers)
        LoopSteps(loop, patches, tells_listeners=False).take(*optimizers)
        if trainer.lightning_module.automatic_optimization:  # so it has no backward in it
            call = FunctionCall(loop, strategy.model, strategy.training_step, in_autocast=False)
            patches.wrap(strategy, "training_step", lambda _, *args: call.watched(*args))


class ObservedFabric:
    """Leaves a Fabric its `stock` plugin, until the guard is closed and after."""

    def __init__(
        self, fabric: Any, adapter: LightningAdapter, stock: Any, knows_of_us: bool
    ) -> None:
        """A script that `knows_of_us` expects a `StepResult` from `optimizer.step()`."""
        self._fabric, self._adapter, self._knows_of_us = fabric, adapter, knows_of_us
        self._started: tuple[ModelRegistry, LoopSteps] | None = None
        self._figures = FabricFigures(fabric)
        adapter.waits_for = "fabric.setup()"
        compat.set_fabric_plugin(Patches(), fabric, stock)
        self._patches = patches = Patches()
        patches.wrap(stock, "forward_context", self._forward_context)
        patches.wrap(stock, "optimizer_step", self._optimizer_step)
        patches.wrap(fabric.strategy, "setup_module", self._setup_module)
        patches.wrap(fabric.strategy, "setup_optimizer", self._setup_optimizer)
        self._stock = stock

    def _start(self) -> tuple[ModelRegistry, LoopSteps]:
        """The run starts in `fabric.setup`, where the ranks have been launched."""
        if self._started is None:
            settings = self._adapter.settings_under(self._fabric.strategy)
            registry = ModelRegistry(settings, self._fabric.device)
            registry.patches.on_close(self._patches.close)
            self._patches.set(self._stock, "guard", registry.guard)
            self._adapter.follow(registry.loop)
            self._started = registry, LoopSteps(registry.loop, registry.patches)
        return self._started

    @contextmanager
    def _forward_context(self, original: Callable[[], Any]) -> Iterator[None]:
        with original():
            if self._started is None:
                yield
                return
            with self._started[0].loop.autocast():
                yield

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        loop = self._start()[0].loop
        self._figures.log_if_due(loop.run)
        return result_in_stock(loop) if self._knows_of_us else result

    def _setup_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> Any:
        self._start()[0].add_model(wrapped := original(module))
        return wrapped

    def _setup_optimizer(self, original: Callable[[Any], Optimizer], optimizer: Any) -> Any:
        registry, steps = self._start()
        registry.add_optimizer(ready := original(optimizer))
        steps.take(ready)
        return ready
