"""Automatic optimisation: Lightning's closures become the micro-batches of a `ClosureStep`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches
from precision_plugin.drivers.closure import Check, ClosureStep
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.stock import step_as_stock
from precision_plugin.numerics import gradients
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.undo import Undo
from precision_plugin.training.closure_update import ClosureUpdate
from precision_plugin.training.run import Runtime
from precision_plugin.training.step import Attempt


class _NothingToLearn(BaseException):
    """Leaves an fp16 update when `training_step` returned None, as stock Lightning does."""


class AutomaticOptimization:
    """Runs each accumulation window as one `ClosureStep`."""

    hooks_muted = False

    def __init__(self, runtime: Runtime, trainer: Any, patches: Patches) -> None:
        self.runtime, self.trainer = runtime, trainer
        self._step: ClosureStep | None = None
        """The window whose update is to come."""
        self._complete = False
        """Whether its last micro-batch has run."""
        self._latest: ClosureStep | None = None
        """That window, or a later evaluation of its last batch by SAM or LBFGS."""
        self._undone = False
        """Whether the latest window ended in a skip or a rollback."""
        self._in_update = False
        self._stays_scaled = False
        """Whether the gradients can stay scaled after the closure, since no hook will see them."""
        loop = trainer.fit_loop.epoch_loop
        compat.wrap_closures(patches, trainer, self._run_closure)
        patches.wrap(loop.automatic_optimization, "run", self._run_batch)
        patches.wrap(loop, "update_lr_schedulers", self._schedule)

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        backpropagate(loss)  # the step has scaled it

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], kwargs: Any) -> Any:
        runtime = self.runtime
        runtime.begin_step()  # a snapshot or a rollback must not happen inside the update
        update = ClosureUpdate(runtime)
        unwatched = compat.is_lightnings_closure(self.trainer, closure)
        unwatched = unwatched and compat.has_stock_step_hooks(self.trainer)

        def evaluate() -> Any:
            self._in_update, self._stays_scaled = True, unwatched
            try:
                loss = closure()
            finally:
                self._in_update = self._stays_scaled = False
            step = self._latest
            attempt = None if step is None else step.attempt
            if attempt is not None and attempt.drop is not None and attempt.is_lost:
                update.abandon(attempt.drop)
            if attempt is not None and unwatched and self._needs_no_hooks(attempt):
                update.proceed(attempt.factor())
            else:
                if attempt is not None and unwatched:
                    gradients.multiply(runtime.state.optimized(), attempt.factor())
                compat.run_step_hooks(self.trainer, optimizer)
                if attempt is not None and attempt.drop is not None:
                    update.abandon(attempt.drop)
                update.proceed()
            if step is not None and not step.has_loss and runtime.precision.dtype == torch.float16:
                raise _NothingToLearn
            return loss

        try:
            result = update.run(partial(step_as_stock, runtime, optimizer, kwargs, evaluate))
        except _NothingToLearn:
            return None
        if self._step is not None and update.drop is not None:
            self._step.attempt.drop = update.drop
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

    def _end_step(self) -> None:
        if self._step is None or not self._complete:
            return
        step, self._step, self._latest = self._step, None, None
        if step.attempt.drop is not None or step.has_loss:
            step.attempt.end()
        self._undone = step.attempt.is_lost
        if self._undone:
            compat.forget_step_logs(self.trainer)

    def _run_closure(self, closure: compat.Closure) -> Any:
        """Run the forward and backward of one batch, and return Lightning's result for it."""
        if closure.backward is None:
            return closure.step()
        step, last = self._step_for(closure), not compat.is_accumulating(self.trainer)
        forward = _Forward(self.runtime, closure)
        early: Check = "loss" if self.runtime.checks_each_call else "later"
        check: Check = "gradients" if last else early
        step.add(forward, {"batch": closure.batch}, check, forward.capture, closure.backward)
        first, latest = forward.take_results()
        if last and step is self._step and step.has_loss:
            step.attempt.check_divergence()
        self._complete = last
        if step.attempt.is_lost:
            step.attempt.undo()
            compat.forget_step_logs(self.trainer)
            latest = first or compat.failed_result(self.trainer)
        elif latest is None:  # it raised, and the ranks will deal with that at the step
            latest = compat.failed_result(self.trainer)
        elif last and step.attempt.has_overflowed and not self._in_update:
            self.runtime.state.discard_gradients()  # a bare optimizer is about to take them
        elif last:
            gradients.multiply(self.runtime.outside_optimizers(), step.attempt.factor())
            if not self._stays_scaled:
                gradients.multiply(self.runtime.state.optimized(), step.attempt.factor())
        latest.closure_loss = latest.loss  # or Lightning would warn that there was none
        return latest

    def _step_for(self, closure: compat.Closure) -> ClosureStep:
        again = self._step is not None and self._complete
        if self._step is not None and not again and closure.zero_grad is None:
            return self._step
        runtime = self.runtime
        step = self._latest = ClosureStep(runtime)
        if not again:
            self._step, self._undone = step, False
        # Gradients that will not be zeroed are added to, so they must be on the same scale.
        kept = runtime.outside_optimizers() if closure.zero_grad else runtime.unscaled_weights()
        step.carried = gradients.copy(kept) if again else []
        gradients.multiply(kept, runtime.run.scale.value)
        return step

    def _needs_no_hooks(self, attempt: Attempt) -> bool:
        """Whether stock's own hooks would leave the gradients as they are."""
        limit = compat.max_norm(self.trainer)
        is_clipped = limit is not None and not gradients.is_safely_below(attempt.norm, limit)
        return attempt.drop is None and not is_clipped

    def _schedule(self, original: Callable[..., None], interval: str, **kwargs: Any) -> None:
        if not (self._undone and interval == "step"):
            original(interval, **kwargs)


class _Forward:
    """Runs `training_step`, and then clears the gradients if Lightning would."""

    def __init__(self, runtime: Runtime, closure: compat.Closure) -> None:
        self._runtime, self._closure = runtime, closure
        self._first = self._latest = None

    def __call__(self) -> Tensor | None:
        is_first = not is_replaying()
        result = self._latest = self._closure.step()
        if is_first:
            self._first = result
        if (zero_grad := self._closure.zero_grad) is not None:
            # `training_step` may have made some, by a backward of its own. Hooks run only once.
            zero_grad() if is_first else gradients.discard(self._runtime.state.optimized())
        loss: Tensor | None = result.closure_loss
        result.closure_loss = None  # or a replay would hold this graph beside its own
        return loss

    def capture(self) -> Undo:
        return partial(setattr, self, "_latest", self._latest)

    def take_results(self) -> tuple[Any, Any]:
        """Return those of the first run and the latest, and let go of them."""
        results, self._first, self._latest = (self._first, self._latest), None, None
        return results
