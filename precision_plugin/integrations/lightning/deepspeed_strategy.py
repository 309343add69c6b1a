"""`DeepSpeedStrategy`: Lightning's own precision plugin stays, and the engine is protected."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import without_autocast
from precision_plugin.calls.output_check import tensors_of
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.drivers.user_loop.watcher import CallWatcher
from precision_plugin.guard import Guard
from precision_plugin.integrations.deepspeed import engine, sections
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import LightningAdapter
from precision_plugin.numerics.finite import can_overflow, extremes
from precision_plugin.numerics.regions import merged
from precision_plugin.reporting.incidents import IncidentLog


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
        module, plan = trainer.lightning_module, None
        if adapter.protects(module):  # each call of the Trainer makes a new engine for it
            plan = adapter.run.regions.plan
            adapter.run.close()
        adapter.follow(None)
        with engine.made_by_an_adapter():
            original(trainer)
        if trainer.state.fn == "fit" and not module.automatic_optimization:
            obstacle = "Under DeepSpeed, manual optimisation is not supported."
            adapter.stand_aside(obstacle, trainer.global_rank)
            return
        if plan is None:
            adapter.log = IncidentLog()
        adapter.follow(loop := engine.attach(strategy.model, settings, log=adapter.log))
        if plan:
            loop.run.regions.apply(merged([loop.run.regions.plan, plan]))
        adapter.bind(trainer, loop.run.host)
        # The engine reaches these through a one-shot redirection, so replay from above that.
        call = FunctionCall(loop, strategy.model, strategy.training_step)
        adapter.patches.wrap(strategy, "training_step", partial(_watched, call))
        for name in ("validation_step", "test_step", "predict_step"):
            step = _EvaluationStep(loop, strategy.model, getattr(strategy, name))
            adapter.patches.wrap(strategy, name, step.watched)

    def teardown(self) -> None:
        self._adapter.teardown()


class _EvaluationStep:
    """A step that is healed whole, if any of its module calls returns what is not finite.

    It may return nothing itself. A call within it cannot be replayed alone, since ZeRO 3 gathers
    weights in the order in which it has seen the modules run.
    """

    def __init__(self, loop: UserLoop, model: nn.Module, step: Callable[..., Any]) -> None:
        self._step, self._call = step, FunctionCall(loop, model, self._run)
        self._watcher = CallWatcher(loop.run.tree, loop.run.patches, self._note)
        self._extremes: list[Tensor] = []

    def watched(self, _: Any, *args: Any) -> Any:
        return self._call.watched(*args)[0]

    def _run(self, *args: Any) -> tuple[Any, list[Tensor]]:
        self._watcher.start(watch_roots=False)
        try:
            return self._step(*args), self._extremes
        finally:
            self._watcher.stop()
            self._extremes = []

    def _note(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        output = module(*args, **kwargs)
        with without_autocast():
            self._extremes += map(extremes, filter(can_overflow, tensors_of(output)))
        return output


def _watched(call: FunctionCall, _: Any, *args: Any) -> Any:
    return call.watched(*args)
