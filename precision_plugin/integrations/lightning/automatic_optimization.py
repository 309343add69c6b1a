"""Automatic optimisation: Lightning's closures become the micro-batches of a `ClosureStep`."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.parallel import is_sharded
from precision_plugin.base.patches import Patches
from precision_plugin.drivers.closure import Check, ClosureStep
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.stock import step_as_stock
from precision_plugin.numerics import gradients
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.undo import Undo
from precision_plugin.training.run import Run
from precision_plugin.training.update import Clipping


class _NothingToLearn(BaseException):
    """Leaves an fp16 update when `training_step` returned None, as stock Lightning does."""


class _Caller(Enum):
    """Who is evaluating the closure."""

    LIGHTNING = auto()
    """It is an early micro-batch, or a hook has gone past us to the bare optimizer."""
    UPDATE_WITH_HOOKS = auto()
    UPDATE_ALONE = auto()
    """No code of the user's will see the gradients, so they can stay scaled until the update."""


class AutomaticOptimization:
    """Runs each accumulation window as one `ClosureStep`."""

    hooks_muted = False

    def __init__(self, run: Run, trainer: Any, patches: Patches) -> None:
        self.run, self.trainer = run, trainer
        self._step: ClosureStep | None = None
        """The window whose update is to come."""
        self._complete = False
        """Whether its last micro-batch has run."""
        self._latest: ClosureStep | None = None
        """That window, or a later evaluation of its last batch by SAM or LBFGS."""
        self._undone = False
        """Whether the latest window ended in a skip or a rollback."""
        self._caller = _Caller.LIGHTNING
        self._has_begun = False
        """Whether the update under way has begun the step that its closure is about to make."""
        loop = trainer.fit_loop.epoch_loop
        compat.wrap_closures(patches, trainer, self._run_closure)
        patches.wrap(loop.automatic_optimization, "run", self._run_batch)
        patches.wrap(loop, "update_lr_schedulers", self._schedule)

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        backpropagate(loss)  # the step has scaled it

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], kwargs: Any) -> Any:
        run = self.run
        if self._step is None:
            run.begin_step()  # a snapshot or a rollback must not happen inside the update
        update = run.updater.with_closure()
        self._has_begun = self._step is None and update.evaluates_first
        unwatched = compat.is_lightnings_closure(self.trainer, closure)
        unwatched = unwatched and compat.has_stock_step_hooks(self.trainer)

        def evaluate() -> Any:
            self._caller = _Caller.UPDATE_ALONE if unwatched else _Caller.UPDATE_WITH_HOOKS
            try:
                loss = closure()
            finally:
                self._caller, self._has_begun = _Caller.LIGHTNING, False
            step = self._latest
            if step is not None and step.drop is not None and step.is_lost:
                update.abandon(step.drop)
            if step is not None and unwatched and step.drop is None:
                update.proceed(step.factor())
            else:
                if step is not None and unwatched:
                    gradients.multiply(run.state.optimized(), step.factor())
                compat.run_step_hooks(self.trainer, optimizer)
                if step is not None and step.drop is not None:
                    update.abandon(step.drop)
                update.proceed()
            if step is not None and not step.has_loss and run.precision.dtype == torch.float16:
                raise _NothingToLearn
            return loss

        try:
            result = update.run(partial(step_as_stock, run, optimizer, kwargs, evaluate))
        except _NothingToLearn:
            return None
        if self._step is not None and update.drop is not None:
            self._step.drop = update.drop
        self._end_step()
        return result

    def _run_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException:
            self._step = self._latest = None
            raise
        self._end_step()  # an `optimizer_step` hook may have gone past us to the bare optimizer
        return result

    def _bare_backward(self, loss: Tensor) -> None:
        """A loss that is a DTensor needs the module's `backward`, which opens `loss_parallel`."""
        (self.trainer.lightning_module.backward if is_sharded(loss) else Tensor.backward)(loss)

    def _end_step(self) -> None:
        if self._step is None or not self._complete:
            return
        step, self._step, self._latest = self._step, None, None
        if step.drop is not None or step.has_loss:
            self.run.ledger.end(step)
        self._undone = step.is_lost
        if self._undone:
            compat.forget_step_logs(self.trainer)

    def _run_closure(self, closure: compat.Closure) -> Any:
        """Run the forward and backward of one batch, and return Lightning's result for it."""
        if closure.backward is None:
            return closure.step()
        step, last = self._step_for(closure), not compat.is_accumulating(self.trainer)
        forward = _Forward(self.run, closure)
        early = Check.LOSS if self.run.counters.checks_each_call else Check.LATER
        check = Check.GRADIENTS if last else early
        if self._caller is _Caller.UPDATE_ALONE and (limit := compat.max_norm(self.trainer)):
            step.clipping = Clipping(limit, self.run.state.optimized)  # as stock's hooks would
        values = {"batch": closure.batch}
        step.add(forward, values, check, forward.capture, closure.backward, self._bare_backward)
        first, latest = forward.take_results()
        if last and step is self._step and step.has_loss:
            self.run.ledger.check_divergence(step)
        self._complete = last
        if step.is_lost:
            step.undo()
            compat.forget_step_logs(self.trainer)
            latest = first or compat.failed_result(self.trainer)
        elif latest is None:  # it raised, and the ranks will deal with that at the step
            latest = compat.failed_result(self.trainer)
        elif last and step.has_overflowed and self._caller is _Caller.LIGHTNING:
            self.run.state.discard_gradients()  # a bare optimizer is about to take them
        elif last:
            unscale = 1 / self.run.counters.scale.value
            gradients.multiply(self.run.updater.outside_optimizers(), unscale)
            if self._caller is not _Caller.UPDATE_ALONE:
                gradients.multiply(self.run.state.optimized(), unscale)
        latest.closure_loss = latest.loss  # or Lightning would warn that there was none
        return latest

    def _step_for(self, closure: compat.Closure) -> ClosureStep:
        again = self._step is not None and self._complete
        if self._step is not None and not again and closure.zero_grad is None:
            return self._step
        run = self.run
        if not self._has_begun:
            run.begin_step()
        step = self._latest = ClosureStep(run)
        if not again:
            self._step, self._undone = step, False
        # Gradients that will not be zeroed are added to, so they must be on the same scale.
        kept = (
            run.updater.outside_optimizers()
            if closure.zero_grad
            else run.updater.unscaled_weights()
        )
        step.carried = gradients.copy(kept) if again else []
        gradients.multiply(kept, run.counters.scale.value)
        return step

    def _schedule(self, original: Callable[..., None], interval: str, **kwargs: Any) -> None:
        if not (self._undone and interval == "step"):
            original(interval, **kwargs)


class _Forward:
    """Runs `training_step`, and then clears the gradients if Lightning would."""

    def __init__(self, run: Run, closure: compat.Closure) -> None:
        self._run, self._closure = run, closure
        self._first = self._latest = None

    def __call__(self) -> Tensor | None:
        is_first = not is_replaying()
        result = self._latest = self._closure.step()
        if is_first:
            self._first = result
        if (zero_grad := self._closure.zero_grad) is not None:
            # `training_step` may have made some, by a backward of its own. Hooks run only once.
            zero_grad() if is_first else gradients.discard(self._run.state.optimized())
        loss: Tensor | None = result.closure_loss
        result.closure_loss = None  # or a replay would hold this graph beside its own
        return loss

    def capture(self) -> Undo:
        return partial(setattr, self, "_latest", self._latest)

    def take_results(self) -> tuple[Any, Any]:
        """Return those of the first run and the latest, and let go of them."""
        results, self._first, self._latest = (self._first, self._latest), None, None
        return results
