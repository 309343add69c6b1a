"""`DeepSpeedStrategy`: Lightning's own precision plugin stays, and the engine is protected."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations.deepspeed import engine, sections
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.patching import shadow


def attach_to_strategy(trainer: Any, plugin: Any) -> None:
    bases = _Precision, compat.namespace_of(trainer).from_trainer("plugins.DeepSpeedPrecision")
    trainer.strategy.precision_plugin = type("SafeMixedPrecision", bases, {})(plugin)
    shadow(ExitStack(), trainer.strategy, "setup", trainer.precision_plugin.set_up)


class _Precision:
    """Mixed into Lightning's `DeepSpeedPrecision`."""

    _latest = None

    def __init__(self, plugin: Any, precision: str = "32-true") -> None:
        super().__init__(precision)  # type: ignore[call-arg]
        self._plugin = plugin

    @property
    def guard(self) -> Guard:
        guard: Guard = self._plugin.guard
        return guard

    @property
    def _guard(self) -> Guard | None:
        guard: Guard | None = self._plugin._guard
        return guard

    def _prepare_for_fit(self, module: Any) -> None:
        if not module.automatic_optimization:
            raise SettingsError("Under DeepSpeed, SafeMixedPrecision needs automatic optimisation.")

    def set_up(self, original: Callable[[Any], None], trainer: Any) -> None:
        plugin, strategy = self._plugin, trainer.strategy
        settings = sections.settle(strategy.config, plugin._given, plugin._settings.preferred)
        _Precision.__init__(self, plugin, compat.precision_name(settings.dtype))
        original(trainer)
        if trainer.state.fn != "fit":
            return
        guard = plugin._guard = engine.attach(strategy.model, settings)
        guard._run.ledgers = [lambda: compat.capture_logs(trainer)]
        guard._run.default_log_dir = trainer.log_dir
        # The engine reaches these through a one-shot redirection, so replay from above that.
        for name in ("training_step", "validation_step"):
            call = FunctionCall(guard._run, strategy.model, getattr(strategy, name))
            shadow(plugin._patches, strategy, name, partial(_watched, call, guard))

    def teardown(self) -> None:
        self._plugin.teardown()


def _watched(call: FunctionCall, guard: Guard, _: Any, *args: Any) -> Any:
    return call.watched(guard, *args)
