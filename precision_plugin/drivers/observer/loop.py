"""A loop that is watched, and never changed.

[Note: observing]
Stock stays in place, with its own scaler and its own update, so that even a run which fails is
stock's. Every entry point shows this loop its calls, its backwards and its steps, and it makes each
of them just as it was asked.

The verdicts are those of a protected `UserLoop`, reached by the same replays. Three things differ:

    a promotion is *withheld*, and in force only in replays     `Precision.trial`
    the first run stands, with its output and its gradients     `failed_call.py`, `window.py`
    a skip or a rollback is recorded, and not made              `observed_drops.py`

A fault therefore comes back in each step. `Recurrence` says when it is looked into again.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from typing_extensions import override

from precision_plugin.drivers.observer.window import ObservedWindow, ObservedWindows
from precision_plugin.drivers.user_loop.forwards import MakeWindow
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.reporting import idle_messages
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.run import Run
from precision_plugin.training.step import StepResult


def loop_for(run: Run, advice: idle_messages.Advice = idle_messages.FRAMEWORK) -> UserLoop:
    return (ObservedLoop if run.settings.observe else UserLoop)(run, advice)


def result_in_stock(loop: UserLoop) -> StepResult:
    """Return an observed loop's latest result, as `applied` only if stock's scaler let it be."""
    result = loop.last_result or StepResult(False, math.nan, math.nan)
    is_applied = result.applied and not loop.run.counters.dropped_in_a_row
    return StepResult(is_applied, result.loss, result.grad_norm if is_applied else math.nan)


class ObservedLoop(UserLoop):
    """Its `backward` must be `given` the stock one. A result that is `applied` was handed on."""

    @override
    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        if self.is_dropping:  # an audit has broken the backward, and it could not be made again
            return super().step(apply, max_norm, optimizer)
        window = self._judge(optimizer)
        self.run.rollback.run_update(apply)
        return self._end(window)

    @override
    def step_with_closure(
        self,
        step: Callable[[Callable[[], Any]], object],
        closure: Callable[[], Any],
        optimizer: Hashable = None,
    ) -> StepResult:
        run = self.run
        windows: list[ObservedWindow | None] = []
        if not self.in_progress:
            run.begin_step()  # a snapshot must not be taken inside the update
        if not run.updater.with_closure().evaluates_first:
            run.rollback.snapshots.wait()

        def evaluate() -> Any:
            loss = closure()
            windows.append(self._judge(optimizer, is_first=not windows))
            return loss

        run.rollback.run_update(lambda: step(evaluate))
        return self._end(next(iter(windows), None))

    @override
    def _windows_of(self, run: Run) -> MakeWindow:
        return ObservedWindows(run)

    def _judge(self, optimizer: Hashable, is_first: bool = True) -> ObservedWindow | None:
        """Call just before an update. Returns None if it has had no backward of its own."""
        window = self.forwards.window if self.in_progress else None
        if window is not None:
            assert isinstance(window, ObservedWindow)
            self.forwards.loss_code.end()
            is_fresh, self.forwards.window = self.check(), None
            if is_first:
                self.watcher.unwatched(window.judge_step, is_fresh, optimizer)
        self.run.rollback.snapshots.wait()
        return window

    def _end(self, window: ObservedWindow | None) -> StepResult:
        if window is None:
            return self.last_result or StepResult(True, math.nan, math.nan)
        counters = self.run.counters
        is_dropped_by_stock = counters.scale.is_dynamic and not math.isfinite(window.norm)
        window.drop = OVERFLOW if is_dropped_by_stock else None
        counters.update_scale(overflowed=is_dropped_by_stock)
        self.run.ledger.count(window)
        self.last_result = StepResult(True, window.loss, window.norm)
        return self.last_result
