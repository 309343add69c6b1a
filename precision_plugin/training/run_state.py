"""The counters of a run."""

import math
from collections.abc import Callable

from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.reporting import rollback_messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.budgets import Budgets
from precision_plugin.settings import Settings


class RunState:
    """The step, the loss scale, the learning-rate factor and the budgets.

    Only its methods change it.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._step = self._dropped_in_a_row = 0
        self._last_was_undone = False
        self._scale = LossScale()
        self._next_scale: Callable[[bool], float] | None = None
        self._lr_factor = 1.0
        self._budgets = Budgets()

    @property
    def step(self) -> int:
        """How many steps have been run, whether applied or not."""
        return self._step

    @property
    def scale(self) -> LossScale:
        return self._scale

    @property
    def lr_factor(self) -> float:
        """What the scheduled learning rate is multiplied by, after repeated rollbacks."""
        return self._lr_factor

    @property
    def budgets(self) -> Budgets:
        """A copy of what has been spent."""
        return self._budgets.copy()

    @property
    def dropped_in_a_row(self) -> int:
        return self._dropped_in_a_row

    @property
    def last_was_undone(self) -> bool:
        """Whether the latest step was a skip or a rollback. What follows a step must pass it by."""
        return self._last_was_undone

    def reset_scale(self, dynamic: bool) -> None:
        """Start at `init_scale`, or at a fixed 1 for a dtype that needs no scaling."""
        given = self._settings
        scale = LossScale.dynamic(given.init_scale, given.growth_interval, given.min_scale)
        self._scale = scale if dynamic else LossScale()

    def follow_scaler(self, next_scale: Callable[[bool], float]) -> None:
        """Let a framework's own scaler move the scale. It is told whether the step overflowed."""
        self._next_scale = next_scale

    def set_scale(self, value: float, good_steps: int = 0) -> None:
        self._scale = self._scale.at(value, good_steps)

    def replace_scale(self, scale: LossScale) -> None:
        """Take a state that was derived from this run's own."""
        self._scale = scale

    def restore_scale(self, saved: LossScale) -> None:
        """Take the value from a snapshot or a checkpoint, whose settings may have been others."""
        self.set_scale(saved.value, saved.good_steps)

    def update_scale(self, overflowed: bool) -> None:
        """Call where stock calls `GradScaler.update`: once for each step of an optimizer."""
        if (scale := self._scale).is_dynamic:
            value = self._next_scale(overflowed) if self._next_scale else None
            growth, backoff = self._settings.scale_factors
            if overflowed:
                self._scale = scale.after_overflow(backoff, value)
            else:
                self._scale = scale.after_good_step(growth, value)

    def count_applied(self) -> None:
        if self._budgets.note_applied(self._settings.snapshot_every):
            self._undo_back_off()
        self._dropped_in_a_row, self._last_was_undone = 0, False
        self._step += 1

    def count_dropped(self, undone: bool) -> None:
        self._dropped_in_a_row += 1
        self._last_was_undone = undone
        self._step += 1

    def spend_skip(self) -> int:
        """Return how many recent steps were skipped, with this one."""
        return self._budgets.spend_skip(self._step)

    def spend_rollback(self) -> int:
        """Return how many rollbacks there were since the last healthy stretch, with this one."""
        return self._budgets.spend_rollback()

    def back_off(self) -> None:
        """If a back-off was undone not long ago, this one is permanent."""
        self._lr_factor *= self._settings.lr_backoff
        if self._budgets.lr_on_trial:
            self._budgets.lr_ceiling, self._budgets.lr_on_trial = self._lr_factor, False

    def jump_to(self, step: int) -> None:
        """Take the step from a framework's checkpoint."""
        self._step, self._dropped_in_a_row, self._last_was_undone = step, 0, False

    def load(self, step: int, lr_factor: float, budgets: Budgets) -> None:
        self.jump_to(step)
        self._lr_factor = lr_factor if self._settings.lr_backoff != 1 else 1.0
        self._budgets = budgets.copy()

    def _undo_back_off(self) -> None:
        budgets = self._budgets
        budgets.lr_on_trial = self._lr_factor < budgets.lr_ceiling
        if budgets.lr_on_trial:
            higher = self._lr_factor / self._settings.lr_backoff
            all_undone = higher > budgets.lr_ceiling or math.isclose(higher, budgets.lr_ceiling)
            self._lr_factor = budgets.lr_ceiling if all_undone else higher
            text = rollback_messages.backed_off(self._lr_factor)
            logger.info("step %d: the run has long been healthy. %s", self._step, text)
