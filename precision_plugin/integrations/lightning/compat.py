"""Lightning's two namespaces, and every private name of Lightning's that we rely on."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base.patches import Patches
from precision_plugin.replay.undo import Undo, capture_metrics


@dataclass(frozen=True)
class Namespace:
    """`lightning.pytorch` and `pytorch_lightning` are the same code with distinct classes."""

    trainer_package: str
    fabric_package: str

    def from_trainer(self, path: str) -> Any:
        return _look_up(self.trainer_package, path)

    def from_fabric(self, path: str) -> Any:
        return _look_up(self.fabric_package, path)


@functools.cache
def _look_up(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(import_module(module), name)


NAMESPACES = [
    Namespace(trainer, fabric)
    for trainer, fabric in [
        ("lightning.pytorch", "lightning.fabric"),
        ("pytorch_lightning", "lightning_fabric"),
    ]
    # A folder that happens to be called "lightning" has a spec too, but no origin.
    if getattr(find_spec(trainer.partition(".")[0]), "origin", None)
]
if not NAMESPACES:
    raise ImportError("This needs Lightning: pip install 'precision-plugin[lightning]'")


def _import_namespaces() -> None:
    """Each one points Lightning's messages at its own logger. Keep the one that the user has."""
    shared: Any = import_module("lightning_utilities.core.rank_zero")
    in_use = any(each.trainer_package in sys.modules for each in NAMESPACES)
    log = shared.log
    for each in reversed(NAMESPACES):
        import_module(each.trainer_package)
    if in_use:
        shared.log = log


_import_namespaces()

PRIVATE_TRAINER_NAMES = (
    "_logger_connector._current_fx",
    "_logger_connector.should_update_logs",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.automatic_optimization._make_closure",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop.update_lr_schedulers",
)
_OUR_FIGURES = "on_train_batch_end.precision/"
_MODULE_STEP_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")


def in_every_namespace(path: str) -> list[type]:
    """Return base classes. Lightning and its CLI accept only their own namespace's subclasses."""
    return [each.from_trainer(path) for each in NAMESPACES]


def precision_name(dtype: torch.dtype | None) -> str:
    return {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}.get(
        dtype or torch.float32, "32-true"
    )


@functools.cache
def stock_without_autocast(namespace: Namespace, dtype: torch.dtype | None) -> Any:
    """Return the stock plugin that converts models and batches: to fp64, or else not at all."""
    name = "DoublePrecision" if dtype == torch.float64 else "Precision"
    return namespace.from_fabric(f"plugins.{name}")()


def missing_name(trainer: Any) -> str | None:
    for name in PRIVATE_TRAINER_NAMES:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            return name
    return None


def use_stock_precision(owner: Any, name: str) -> None:
    """Give a Trainer or Fabric the plugin that it would have made for `precision=name`."""
    if is_trainer(owner):
        connector = owner._accelerator_connector
        connector._precision_flag, connector._precision_plugin_flag = name, None
        owner.strategy.precision_plugin = connector._check_and_init_precision()
    else:
        connector = owner._connector
        connector._precision_input, connector._precision_instance = name, None
        set_fabric_plugin(Patches(), owner, connector._check_and_init_precision())


def is_trainer(owner: Any) -> bool:
    """It may also be a Fabric."""
    return isinstance(owner, tuple(in_every_namespace("Trainer")))


def fabric_namespace_of(fabric: Any) -> Namespace:
    return next(each for each in NAMESPACES if isinstance(fabric, each.from_fabric("Fabric")))


def namespace_of(trainer: Any) -> Namespace:
    return next(each for each in NAMESPACES if isinstance(trainer, each.from_trainer("Trainer")))


def plugin_given_to(strategy: Any) -> Any:
    """Return the precision plugin that a strategy object was made with, if any."""
    return getattr(strategy, "_precision_plugin", None) or getattr(strategy, "_precision", None)


def starts_new_process(strategy: Any) -> bool:
    return getattr(strategy, "_start_method", "popen") != "popen"


def trainer_of(module: Any) -> Any:
    """Return a LightningModule's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def set_fabric_plugin(patches: Patches, fabric: Any, plugin: Any) -> None:
    patches.set(fabric.strategy, "precision", plugin)
    patches.set(fabric, "_precision", plugin)


def is_placeholder(optimizer: Any) -> bool:
    """Whether this stands for a `configure_optimizers` that returned None."""
    return type(optimizer).__name__ == "_MockOptimizer"


def averaged_models(trainer: Any) -> dict[str, Any]:
    """Return the models that `WeightAveraging` callbacks keep, which must roll back too."""
    return {
        callback.state_key: callback._average_model for callback in averaging_callbacks(trainer)
    }


def hold_averages(trainer: Any) -> None:
    """Keep a dropped step out of the averages. They go by `global_step`, which has moved."""
    for callback in averaging_callbacks(trainer):
        callback._latest_update_step = trainer.global_step


def averaging_callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if hasattr(each, "_latest_update_step")]


def interval_of(savers: list[Any]) -> str:
    """Say how often the most frequent of some `ModelCheckpoint`s saves."""
    regular = [each for each in savers if not getattr(each, "monitor", None) or each.save_last]
    for name, unit in [("_every_n_train_steps", "step"), ("_every_n_epochs", "epoch")]:
        if counts := [count for each in regular if (count := getattr(each, name, None))]:
            return f"{min(counts):,} {unit}{'s' * (min(counts) > 1)}"
    return "all the steps since"


def wrap_closures(patches: Patches, trainer: Any, run: Callable[["Closure"], Any]) -> None:
    """Have `run` do the work of each closure that automatic optimisation makes.

    The object stays Lightning's own, and so gives its warnings and errors. Each run has a cache of
    its own for the warning that `training_step` returned None, so that no other run silences it.
    """
    warned = namespace_of(trainer).from_trainer("loops.optimization.automatic.WarningCache")()

    def make(original: Any, kwargs: Any, *rest: Any) -> Any:
        made = original(kwargs, *rest)
        parts = Closure(made._step_fn, made._zero_grad_fn, made._backward_fn, kwargs.get("batch"))
        made._step_fn = functools.partial(run, parts)
        made._zero_grad_fn = made._backward_fn = None
        made.warning_cache = warned
        return made

    patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make)


def optimization_loops(trainer: Any) -> list[Any]:
    """Return those whose `run` takes the arguments of `training_step`, as its last."""
    loop = trainer.fit_loop.epoch_loop
    return [loop.automatic_optimization, loop.manual_optimization]


def is_lightnings_closure(trainer: Any, closure: Any) -> bool:
    stock = namespace_of(trainer).from_trainer("loops.optimization.automatic.Closure")
    return isinstance(closure, stock)


def stop_profiling_step(trainer: Any) -> None:
    """After an optimizer step was cut short. A profiler refuses to start an action twice."""
    with suppress(ValueError):  # it had not been started
        trainer.profiler.stop("optimizer_step")


@dataclass(frozen=True)
class Closure:
    """The parts of Lightning's closure for one batch."""

    step: Callable[[], Any]
    """Runs `training_step`. The result has a `closure_loss`, divided for accumulation."""
    zero_grad: Callable[[], None] | None
    """Present for the first batch of an accumulation window."""
    backward: Callable[[Tensor], None] | None
    """Absent where a callback wants only the forwards."""
    batch: Any


def failed_result(trainer: Any) -> Any:
    """Return the result of a `training_step` that raised. Callbacks expect it to have a loss."""
    result = namespace_of(trainer).from_trainer("loops.optimization.automatic.ClosureResult")
    return result(torch.tensor(torch.nan, device=trainer.strategy.root_device))


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def is_logging_step(trainer: Any) -> bool:
    if not trainer._logger_connector.should_update_logs:
        return False
    return not (trainer.lightning_module.automatic_optimization and is_accumulating(trainer))


def logger_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def has_stock_step_hooks(trainer: Any) -> bool:
    """Whether `run_step_hooks` would run none of the user's code, and at most clip by norm."""
    plugin = trainer.precision_plugin
    hooks = [(each, "on_before_optimizer_step") for each in trainer.callbacks]
    hooks += [(trainer.lightning_module, name) for name in _MODULE_STEP_HOOKS]
    hooks += [(plugin, name) for name in ("clip_gradients", "clip_grad_by_norm", "main_params")]
    stock = _stock_step_hooks()
    return trainer.gradient_clip_algorithm in (None, "norm") and all(
        getattr(getattr(owner, name), "__func__", None) in stock for owner, name in hooks
    )


@functools.cache
def _stock_step_hooks() -> set[Any]:
    kinds = ("Callback", "LightningModule", "plugins.Precision")
    classes = [cls for kind in kinds for cls in in_every_namespace(kind)]
    names = (*_MODULE_STEP_HOOKS, "clip_grad_by_norm", "main_params")
    return {getattr(cls, name) for cls in classes for name in names if hasattr(cls, name)}


def max_norm(trainer: Any) -> float | None:
    value = trainer.gradient_clip_val
    return value if value is not None and value > 0 else None


def run_step_hooks(trainer: Any, optimizer: Any) -> None:
    """Call `on_before_optimizer_step`, then clip, as the stock plugins do.

    Their own method tests `isinstance` within one namespace, and skips clipping in the other.
    """
    look_up = namespace_of(trainer).from_trainer
    call_module = look_up("trainer.call._call_lightning_module_hook")
    look_up("trainer.call._call_callback_hooks")(trainer, "on_before_optimizer_step", optimizer)
    call_module(trainer, "on_before_optimizer_step", optimizer)
    if trainer.lightning_module.automatic_optimization:
        call_module(
            trainer,
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )


def capture_logs(trainer: Any) -> Undo:
    """Capture what `self.log` has accumulated in the running loop."""
    results, connector = trainer._results, trainer._logger_connector
    if results is None:
        return lambda: None
    entries, hook = dict(results), connector._current_fx
    theirs = (each for key, each in entries.items() if not key.startswith(_OUR_FIGURES))
    undo_values = capture_metrics(theirs)

    def undo() -> None:
        results.clear()
        results.update(entries)
        undo_values()
        connector._current_fx = hook

    return undo


def forget_step_logs(trainer: Any) -> None:
    """After a skip, keep the logger from showing the previous step's values as this one's."""
    for entry in trainer.fit_loop.epoch_loop._results.values():
        if entry.meta.fx == "training_step":
            entry._forward_cache = None


def capture_step_count(trainer: Any) -> Undo:
    """Capture the counter behind `global_step` in manual optimisation."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    state = progress.state_dict()
    return lambda: progress.load_state_dict(state)
