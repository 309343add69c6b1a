"""`Guard`: protection for a plain PyTorch loop, and the handle that every framework gives back."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from precision_plugin import config
from precision_plugin.base import nested
from precision_plugin.base.model import Models
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.drivers.closure import Check, ClosureStep
from precision_plugin.drivers.observer.loop import loop_for
from precision_plugin.drivers.observer.recipe import StockRecipe
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.policy import validation
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import idle_messages
from precision_plugin.reporting.incidents import Incident, Listener
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.training_state import Stateful
from precision_plugin.training.host import Host
from precision_plugin.training.run import Run
from precision_plugin.training.step import StepResult
from precision_plugin.training.update import Clipping


class Guard:
    """Trains a model in half precision, and repairs what goes wrong.

    Either hand over the loss function, which lets every fault be replayed::

        result = guard.step(loss_fn, batch)

    or keep your own loop::

        with guard.autocast():
            loss = criterion(model(x), y)
        guard.backward(loss)
        guard.step()

    Args:
        model: A module, or a dict of modules by name.
        optimizer: An optimizer, or a list of those that step together.
        scheduler: A scheduler, or a list. Stepped after each step but a skip or a rollback.
        max_grad_norm: The norm that gradients are clipped to.
        **settings: `dtype`, `exclude` and the rest of docs/settings.md.
    """

    _schedulers: Sequence[Any] = ()
    _max_grad_norm: float | None = None
    _recipe: StockRecipe | None = None
    """What trains in the guard's place, with `observe=True`."""

    def __init__(
        self,
        model: Models,
        optimizer: Optimizer | Sequence[Optimizer],
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        max_grad_norm: float | None = None,
        **settings: Any,
    ) -> None:
        parsed = config.resolve(settings)
        self._schedulers = _check_schedulers(scheduler, saved=parsed.checkpoint_dir is not None)
        self._max_grad_norm = _check_max_norm(max_grad_norm)
        self._loop = loop_for(run := Run(model, parsed), idle_messages.GUARD)
        if parsed.observe:
            self._recipe = StockRecipe(self._loop, self._schedulers, self._max_grad_norm)
        try:
            run.bind(Host(schedulers=self._schedulers))
            optimizers = listed_optimizers(optimizer)
            for each in optimizers:
                validation.check_optimizer(each)
                validation.check_needs_no_closure(each)
            run.set_optimizers(optimizers)
            self._loop.idleness.watch(run.state.optimized())
        except BaseException:
            self.close()
            raise

    @property
    def _run(self) -> Run:
        return self._loop.run

    def step(self, loss_fn: Callable[..., Any] | None = None, *micro_batches: Any) -> StepResult:
        """Take one optimizer step, and clear the gradients.

        With `loss_fn`, call it under autocast on each micro-batch (or once with no argument) and
        train on the mean. It returns a loss, `(loss, anything)` or a mapping with a "loss", and is
        called again when something goes wrong. Without it, use the gradients from
        `backward`.
        """
        if loss_fn is None:
            result = self._step_with_gradients()
        elif self._loop.in_progress:
            raise PrecisionError("After guard.backward(loss), call guard.step() with no arguments.")
        elif not callable(loss_fn):
            raise PrecisionError(
                f"guard.step() takes a function that computes the loss, not a "
                f"{type(loss_fn).__name__}. To use a loss you have, call guard.backward(loss)."
            )
        elif self._recipe is not None:
            result = self._recipe.step_with(lambda *batch: _split(loss_fn(*batch)), micro_batches)
        else:
            result = self._step_with(loss_fn, micro_batches)
        if not (result.applied or self._run.counters.last_was_undone or self._recipe):
            self._schedule_after_overflow()
        self._loop.reset()
        self._run.state.discard_gradients()
        self._run.tell_listeners()
        return result

    def autocast(self) -> AbstractContextManager[None]:
        """Return the context for your own forward, in training or evaluation.

        A model call that overflows in it is healed before its output is returned.
        """
        return self._loop.autocast()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Like `loss.backward()`. It leaves unscaled gradients, not finite if the step is lost."""
        (self._recipe or self._loop).backward(loss, *args, **kwargs)

    def register(self, **objects: Stateful) -> None:
        """Roll these back with the model. Anything with a `state_dict` will do, such as an EMA."""
        for name, each in objects.items():
            if not isinstance(each, Stateful):
                raise SettingsError(f"{name} needs state_dict() and load_state_dict() methods.")
        self._run.register(objects)

    def on_incident(self, function: Listener) -> Listener:
        """Have `function` called with each `Incident`, once its step is over. Returns `function`.

        What it raises ends the run, on every rank. It may be given on some ranks only.
        """
        self._run.log.listen(function)
        return function

    def accept(self) -> None:
        """Say that the present weights and loss are deliberate: no rollback goes back past here.

        Call it between steps and on every rank, when you reset a layer or change the objective.
        """
        self._run.rollback.accept(self._run.counters.step)

    def rollback(self) -> int:
        """Go back to the last good state now, and return how many steps had been run by then.

        Call it between steps and on every rank. The data and the schedule go on. With no state to
        go back to, it raises `RecoveryError`.
        """
        self._loop.reset()
        step = self._run.roll_back()
        self._run.log.listeners.tell(self._run.ranks)
        return step

    @property
    def promoted(self) -> list[str]:
        """The names of the modules that were promoted to fp32. "" is the root."""
        return promoted_in(self._run.regions.plan)

    @property
    def incidents(self) -> list[Incident]:
        """What was done in this process, oldest first. The last 10,000 are kept."""
        return list(self._run.log.incidents)

    @property
    def dtype(self) -> torch.dtype:
        return self._run.regions.dtype

    @property
    def loss_scale(self) -> float:
        return self._run.counters.scale.value

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, promotions and counters, to save beside the model and optimizer."""
        return self._run.guard_state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run.load_guard_state(GuardState.from_dict(state))
        self._loop.reset()

    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        """Write the promotions as JSON, for the `plan` setting, and return the file's path.

        Given a folder, it writes `precision_plan.json` there. An observed run writes those that it
        would have had.
        """
        return self._run.precision.save_plan(path)

    def resume(self) -> int | None:
        """Load the newest whole checkpoint in `checkpoint_dir`.

        Returns how many steps had been run when it was taken, or None if there is none.
        """
        if (step := self._run.resume()) is not None:
            self._loop.reset()
        return step

    def close(self) -> None:
        """Finish any write, and leave the model and the framework with nothing of ours attached."""
        self._run.close()

    def _step_with_gradients(self) -> StepResult:
        if self._recipe is not None:
            return self._recipe.step()
        return self._loop.step(self._apply, self._max_grad_norm)

    def _step_with(self, loss_fn: Callable[..., Any], batches: Sequence[Any]) -> StepResult:
        run, calls = self._run, [(batch,) for batch in batches] or [()]
        outputs: list[Any] = [None] * len(calls)

        def forward(index: int) -> Tensor:
            early = index < len(calls) - 1
            with run.tree.wrappers.accumulating() if early else NO_CONTEXT, run.autocast():
                loss, extra = _split(loss_fn(*calls[index]))
            outputs[index] = extra if extra is None else nested.map_tensors(Tensor.detach, extra)
            return loss / len(calls) if len(calls) > 1 else loss

        def capture_outputs() -> Undo:
            return partial(outputs.__setitem__, slice(None), list(outputs))

        self._loop.idleness.stop_watching()
        run.state.discard_gradients()
        run.begin_step()
        step = ClosureStep(run)
        if self._max_grad_norm is not None:
            step.clipping = Clipping(self._max_grad_norm, run.state.in_model_order)
        for index, arguments in enumerate(calls):
            label = f"micro_batches[{index}]" if len(calls) > 1 else "batch"
            values = dict.fromkeys([label], *arguments)
            check = Check.GRADIENTS if index == len(calls) - 1 else Check.NOTHING
            step.add(partial(forward, index), values, check, capture_outputs)
        returned = list(outputs)  # before a replay can overwrite them
        applied = run.ledger.commit(step, self._apply, step.factor())
        result = StepResult(applied, step.loss, step.norm if applied else math.nan, returned)
        outputs[:] = [None] * len(calls)  # a snapshot may keep `forward` for a long time
        return result

    def _apply(self) -> None:
        for each in (*self._run.state.optimizers, *self._schedulers):
            each.step()

    def _schedule_after_overflow(self) -> None:
        """A loop around GradScaler steps its schedulers whether or not the optimizer has moved."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            for scheduler in self._schedulers:
                scheduler.step()


def guard_for(loop: UserLoop, kind: type[Guard] = Guard) -> Guard:
    """Return the user's handle of a run that a framework drives."""
    guard = kind.__new__(kind)
    guard._loop = loop
    return guard


def _split(returned: Any) -> tuple[Tensor, Any]:
    loss: Any = returned
    extra: Any = None
    if isinstance(returned, Mapping):
        loss, extra = returned.get("loss"), returned
    elif isinstance(returned, tuple) and returned:
        loss, extra = returned[0], returned[1] if len(returned) == 2 else returned[1:]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise PrecisionError(
            f"loss_fn must return a scalar loss, or (loss, anything). Got {found}."
        )
    return loss, extra


def listed_optimizers(given: Any) -> list[Any]:
    """None or an empty list is returned as the one item, so that it is refused by name."""
    return _listed(given) or [given]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _check_schedulers(given: Any, saved: bool) -> list[Any]:
    for scheduler in _listed(given):
        if isinstance(scheduler, ReduceLROnPlateau):
            raise SettingsError(
                "ReduceLROnPlateau needs a metric. Step it yourself, and leave it out."
            )
        if not callable(getattr(scheduler, "step", None)):
            raise SettingsError(f"The scheduler must have a step() method. Got {scheduler!r}.")
        if saved and not isinstance(scheduler, Stateful):
            raise SettingsError(f"{scheduler!r} needs a state_dict, to be saved in checkpoint_dir.")
    return _listed(given)


def _check_max_norm(value: Any) -> float | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0
    ):
        raise SettingsError(f"max_grad_norm={value!r} must be a positive number, or None.")
    return None if value is None else float(value)
