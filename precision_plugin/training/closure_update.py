"""Call `optimizer.step(closure)`, where the forward and backward run inside the update."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.run import Runtime


class _Abandoned(BaseException):
    """Leaves the optimizer's `step`. It is no Exception, so that its handlers let it pass."""


class ClosureUpdate:
    """One update by an optimizer that calls its closure, once or as often as SAM and LBFGS do.

    After each evaluation the closure calls `proceed` or `abandon`.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._weights = runtime.state.optimized()
        self._versions = [weight._version for weight in self._weights]
        self._stack = ExitStack()
        self.drop: DroppedStep | None = None

    def run(self, step: Callable[[], Any]) -> Any:
        """Call `step`, and return its result, or None if it was abandoned."""
        if self._may_start_at_once():
            self._runtime.rollback.snapshots.wait()
        try:
            with self._runtime.optimizers_hooked(), self._stack:
                return step()
        except _Abandoned:
            return None

    def proceed(self, factor: float | Tensor = 1.0) -> None:
        """Let the optimizer have the gradients, multiplied by `factor`."""
        torch.clear_autocast_cache()  # the weights may move before the next evaluation
        self._stack.close()
        self._stack.enter_context(self._runtime.gradients_multiplied(factor))

    def abandon(self, drop: DroppedStep) -> None:
        """Leave the update. If it has moved the weights already, only a rollback undoes that."""
        self.drop = drop
        if self.has_begun and drop.action != "rollback":
            self.drop = DroppedStep("rollback", messages.MID_UPDATE.format(drop.cause))
        raise _Abandoned

    @property
    def has_begun(self) -> bool:
        return self._versions != [weight._version for weight in self._weights]

    def _may_start_at_once(self) -> bool:
        """torch's own optimizers evaluate the closure before they touch a weight."""
        modules = (type(each).__module__ for each in self._runtime.state.optimizers)
        return not all(module.startswith("torch.optim.") for module in modules)
