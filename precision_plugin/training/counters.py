"""The counters of a run."""

import math
from collections.abc import Callable

from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.reporting import rollback_messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.budgets import Budgets
from precision_plugin.settings import Settings

_STEPS_A_FAULT_IS_EXPECTED = 8


class Counters:
    """The step, the loss scale, the learning-rate factor and the budgets.

    Only its methods change it.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.step = 0
        """How many steps have been run, whether applied or not."""
        self.scale = LossScale()
        self.lr_factor = 1.0
        """What the scheduled learning rate is multiplied by, after repeated rollbacks."""
        self.dropped_in_a_row = 0
        self.last_was_undone = False
        """Whether the latest step was a skip or a rollback. What follows a step must pass it by."""
        self.lowest_of_scalers: float | None = None
        """Where the user has several, `scale` is that of each in turn."""
        self._first_scale, self._is_users_scale = settings.init_scale, False
        self._next_scale: Callable[[bool], float] | None = None
        self._budgets = Budgets()
        self._fault_expected_in = range(0)

    @property
    def budgets(self) -> Budgets:
        """A copy of what has been spent."""
        return self._budgets.copy()

    @property
    def expects_a_fault(self) -> bool:
        """For a few steps after one, in case it returns, no check is put off."""
        return self.step in self._fault_expected_in

    @property
    def checks_each_call(self) -> bool:
        return self._settings.check == "call" or self.step in self._fault_expected_in

    def expect_a_fault(self) -> None:
        self._fault_expected_in = range(self.step, self.step + _STEPS_A_FAULT_IS_EXPECTED)

    def reset_scale(self, dynamic: bool) -> None:
        """Start at `init_scale`, or at a fixed 1 for a dtype that needs no scaling."""
        given = self._settings
        scale = LossScale.dynamic(given.init_scale, given.growth_interval, given.min_scale)
        self.scale = scale if dynamic else LossScale()

    def follow_scaler(self, next_scale: Callable[[bool], float]) -> None:
        """Let a framework's own scaler move the scale. It is told whether the step overflowed."""
        self._next_scale = next_scale

    def begin_users_scale(
        self, value: float, growth_interval: int, next_scale: Callable[[bool], float]
    ) -> None:
        """Follow a scaler that the user saves and loads: see [Note: the user's scaler]."""
        self.scale = LossScale.dynamic(value, growth_interval, self._settings.min_scale)
        self._first_scale, self._is_users_scale, self._next_scale = value, True, next_scale

    def set_scale(self, value: float, good_steps: int = 0) -> None:
        self.scale = self.scale.at(value, good_steps)

    def see_scale(self, value: float) -> None:
        self.scale = self.scale.as_seen(value)

    def replace_scale(self, scale: LossScale) -> None:
        """Take a state that was derived from this run's own."""
        self.scale = scale

    def undo_fall_of_scale(self) -> None:
        """A diagnosis has shown that no lower scale helps."""
        self.scale = self.scale.put_back(self._first_scale)

    def restore_scale(self, saved: LossScale) -> None:
        """Take the value from a snapshot or a checkpoint, whose settings may have been others."""
        if self._is_users_scale:  # which a snapshot may be older than
            self.set_scale(self.scale.put_back(self._first_scale).value)
        else:
            self.set_scale(saved.value, saved.good_steps)

    def update_scale(self, overflowed: bool) -> None:
        """Call where stock calls `GradScaler.update`: once for each step of an optimizer."""
        if (scale := self.scale).is_dynamic:
            value = self._next_scale(overflowed) if self._next_scale else None
            growth, backoff = self._settings.scale_factors
            if overflowed:
                self.scale = scale.after_overflow(backoff, value)
                if self._settings.observe:
                    self.see_scale(scale.value * backoff if value is None else value)
            else:
                self.scale = scale.after_good_step(growth, value)

    def count_applied(self) -> None:
        if self._budgets.note_applied(self._settings.snapshot_every):
            self._undo_back_off()
        self.dropped_in_a_row, self.last_was_undone = 0, False
        self.step += 1

    def count_dropped(self, undone: bool) -> None:
        self.dropped_in_a_row += 1
        self.last_was_undone = undone
        self.step += 1

    def spend_skip(self) -> int:
        """Return how many recent steps were skipped, with this one."""
        return self._budgets.spend_skip(self.step)

    def spend_rollback(self) -> int:
        """Return how many rollbacks there were since the last healthy stretch, with this one."""
        return self._budgets.spend_rollback()

    def back_off(self) -> None:
        """If a back-off was undone not long ago, this one is permanent."""
        self.lr_factor *= self._settings.lr_backoff
        if self._budgets.lr_on_trial:
            self._budgets.lr_ceiling, self._budgets.lr_on_trial = self.lr_factor, False

    def jump_to(self, step: int) -> None:
        """Take the step from a framework's checkpoint."""
        self.step, self.dropped_in_a_row, self.last_was_undone = step, 0, False

    def load(self, step: int, lr_factor: float, budgets: Budgets) -> None:
        self.jump_to(step)
        self.lr_factor = lr_factor if self._settings.lr_backoff != 1 else 1.0
        self._budgets = budgets.copy()

    def _undo_back_off(self) -> None:
        budgets = self._budgets
        budgets.lr_on_trial = self.lr_factor < budgets.lr_ceiling
        if budgets.lr_on_trial:
            higher = self.lr_factor / self._settings.lr_backoff
            all_undone = higher > budgets.lr_ceiling or math.isclose(higher, budgets.lr_ceiling)
            self.lr_factor = budgets.lr_ceiling if all_undone else higher
            text = rollback_messages.backed_off(self.lr_factor)
            logger.info("step %d: the run has long been healthy. %s", self.step, text)
