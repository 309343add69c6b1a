"""Manual optimisation: each `training_step` is a `ManualStep`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches
from precision_plugin.drivers.manual.step import ManualStep
from precision_plugin.errors import PrecisionError
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.stock import step_as_stock
from precision_plugin.replay.undo import Undo
from precision_plugin.rollback.training_state import SCHEDULED
from precision_plugin.training.run import Run


class ManualOptimization:
    """Routes the backwards and optimizer steps of `training_step` to its `ManualStep`."""

    def __init__(self, run: Run, trainer: Any, patches: Patches) -> None:
        self.run, self.trainer = run, trainer
        self._step: ManualStep | None = None
        patches.wrap(trainer.strategy, "training_step", self._training_step)

    @property
    def hooks_muted(self) -> bool:
        return self._step is not None and not self._step.progress.is_live

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        if self._step is None:
            raise PrecisionError(
                "manual_backward was called outside training_step, where it cannot be replayed. "
                "Move it into training_step."
            )
        self._step.backward(loss, backpropagate)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], kwargs: Any) -> Any:
        hooks = partial(compat.run_step_hooks, self.trainer, optimizer)
        update = partial(step_as_stock, self.run, optimizer, kwargs)
        if self._step is None:  # in a hook, with gradients that were checked when they were made

            def evaluate() -> Any:
                result = closure()
                hooks()
                return result

            if self.run.overflows.spoils(optimizer):
                evaluate()
                return self.run.overflows.drop_step(optimizer)
            result = self.run.updater.update(partial(update, evaluate))
            self.run.counters.update_scale(overflowed=False)
            return result
        try:
            return self._step.step(optimizer, closure, hooks, update)
        except BaseException:
            compat.stop_profiling_step(self.trainer)
            raise

    def _training_step(self, original: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        function = partial(original, batch, *rest)
        self._step = ManualStep(self.run, function, {"batch": batch}, self._capture_schedule)
        try:
            result, finished = self._step.execute()
        finally:
            self._step = None
        if not finished:
            compat.forget_step_logs(self.trainer)
        return result

    def _capture_schedule(self) -> Undo:
        undo_count = compat.capture_step_count(self.trainer)
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        groups = [
            group for optimizer in self.trainer.optimizers for group in optimizer.param_groups
        ]
        options = [{k: copy.deepcopy(g[k]) for k in SCHEDULED if k in g} for g in groups]

        def undo() -> None:
            undo_count()
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(copy.deepcopy(state))
            for group, saved in zip(groups, options, strict=True):
                group.update(saved)

        return undo
