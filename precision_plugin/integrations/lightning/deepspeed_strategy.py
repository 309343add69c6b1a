"""`DeepSpeedStrategy`: Lightning's own precision plugin stays, and the engine is protected."""

from collections.abc import Callable
from functools import partial
from typing import Any

from precision_plugin.base.patches import Patches
from precision_plugin.guard import Guard
from precision_plugin.integrations.deepspeed import engine, sections
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import LightningAdapter


def attach_to_strategy(trainer: Any, adapter: LightningAdapter) -> None:
    stock = compat.namespace_of(trainer).from_trainer("plugins.DeepSpeedPrecision")
    plugin = type("SafeMixedPrecision", (_EnginePrecision, stock), {})(adapter)
    trainer.strategy.precision_plugin = plugin
    Patches().wrap(trainer.strategy, "setup", plugin.set_up)  # for as long as it has this plugin


def leave_engines(strategy: Any) -> None:
    """Keep the runner for unmodified scripts from protecting the engines of an unprotected run."""

    def set_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with engine.made_by_an_adapter():
            return original(*args, **kwargs)

    for name in ("setup", "setup_module", "setup_module_and_optimizers"):
        if hasattr(strategy, name):
            Patches().wrap(strategy, name, set_up)


class _EnginePrecision:
    """Mixed into Lightning's `DeepSpeedPrecision`."""

    def __init__(self, adapter: LightningAdapter, precision: str = "32-true") -> None:
        super().__init__(precision)  # type: ignore[call-arg]
        self._adapter = adapter

    @property
    def guard(self) -> Guard:
        return self._adapter.guard

    def set_up(self, original: Callable[[Any], None], trainer: Any) -> None:
        adapter, strategy = self._adapter, trainer.strategy
        settings = sections.settle(strategy.config, adapter.keywords, adapter.settings.preferred)
        _EnginePrecision.__init__(self, adapter, compat.precision_name(settings.dtype))
        with engine.made_by_an_adapter():
            original(trainer)
        if trainer.state.fn != "fit":
            return
        if not trainer.lightning_module.automatic_optimization:
            obstacle = "Under DeepSpeed, manual optimisation is not supported."
            adapter.stand_aside(obstacle, trainer.global_rank)
            return
        adapter.follow(loop := engine.attach(strategy.model, settings))
        adapter.bind(trainer, loop.run.host)
        # The engine reaches these through a one-shot redirection, so replay from above that.
        for name in ("training_step", "validation_step"):
            call = FunctionCall(loop, strategy.model, getattr(strategy, name))
            adapter.patches.wrap(strategy, name, partial(_watched, call))

    def teardown(self) -> None:
        self._adapter.teardown()


def _watched(call: FunctionCall, _: Any, *args: Any) -> Any:
    return call.watched(*args)
