"""Automatic optimisation: Lightning's closures become the micro-batches of a `ClosureStep`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.drivers.closure import ClosureStep
from precision_plugin.errors import PrecisionError
from precision_plugin.integrations.lightning import compat
from precision_plugin.numerics import gradients
from precision_plugin.patches import Patches
from precision_plugin.runtime.runtime import Runtime


class AutomaticOptimization:
    """Runs each accumulation window as one `ClosureStep`."""

    hooks_muted = False

    def __init__(self, runtime: Runtime, trainer: Any, patches: Patches) -> None:
        self.runtime, self.trainer = runtime, trainer
        self._step: ClosureStep | None = None
        self._dropped = False
        self._unwatched = False
        """Whether the gradients can stay scaled until the update, since no hook will see them."""
        compat.wrap_closures(patches, trainer, lambda closure: _GuardedClosure(self, closure))
        patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._schedule)

    def run_batch(self, closure: compat.Closure) -> Any:
        """Run the forward and backward of one batch, and return Lightning's result for it."""
        if self._step is None or closure.zero_grad is not None:
            self._step, self._dropped = ClosureStep(self.runtime), False
        step, last = self._step, not compat.is_accumulating(self.trainer)
        results: dict[str, Any] = {}
        first_run = True

        def forward() -> Tensor | None:
            nonlocal first_run
            was_first, first_run = first_run, False
            result = results["latest"] = closure.step()
            if was_first:
                results["first"] = result
                if closure.zero_grad is not None:
                    closure.zero_grad()
            loss: Tensor | None = result.closure_loss
            result.closure_loss = None  # or a replay would hold this graph beside its own
            return loss

        step.add(
            forward, {"batch": closure.batch}, "gradients" if last else "loss", closure.backward
        )
        first, latest = results.pop("first", None), results.pop("latest", None)
        if last:
            step.attempt.check_divergence()
        if step.attempt.drop is not None:
            step.attempt.undo()
            compat.forget_step_logs(self.trainer)
            return first or compat.failed_result(self.trainer)
        if last and not self._unwatched:
            gradients.multiply(self.runtime.state.optimized(), step.factor())
        return latest

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        backpropagate(loss)  # the step has scaled it

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], kwargs: Any) -> Any:
        own = isinstance(closure, _GuardedClosure)
        self._unwatched = unwatched = own and compat.has_stock_step_hooks(self.trainer)
        try:
            loss = closure()
        finally:
            self._unwatched = False
        step, self._step = self._step, None
        if step is None:
            raise PrecisionError(
                "optimizer_step must run Lightning's closure once before it steps."
            )
        self._dropped = step.attempt.drop is not None
        if not self._dropped:
            if not step.has_loss:
                return loss
            if not unwatched:
                compat.run_step_hooks(self.trainer, optimizer)
            factor = step.factor(compat.max_norm(self.trainer)) if unwatched else 1
            self.runtime.update(partial(optimizer.step, **kwargs), factor)
        step.attempt.end()
        if self._dropped:
            compat.forget_step_logs(self.trainer)
        return loss

    def _schedule(self, original: Callable[..., None], interval: str, **kwargs: Any) -> None:
        if not (self._dropped and interval == "step"):
            original(interval, **kwargs)


class _GuardedClosure:
    """What Lightning's loop gets in place of its own closure."""

    def __init__(self, driver: AutomaticOptimization, closure: compat.Closure) -> None:
        self._driver, self._closure = driver, closure
        self._result: Any = None

    def __call__(self) -> Any:
        if self._result is not None:
            raise PrecisionError(
                "The optimizer closure was run twice for one batch, which SafeMixedPrecision "
                "cannot protect. Use manual optimisation for methods such as SAM."
            )
        self._result = self._driver.run_batch(self._closure)
        return self._result.loss

    def consume_result(self) -> Any:
        if self._result is None:
            raise PrecisionError("optimizer_step must run the closure that Lightning gives it.")
        return self._result
