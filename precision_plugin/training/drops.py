"""Act on a dropped step: skip it, roll back, or stop the run when a budget is spent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import torch

from precision_plugin.base.ranks import Ranks
from precision_plugin.base.signals import interrupt_deferred, signals_deferred
from precision_plugin.errors import RecoveryError
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.policy.precision import Precision
from precision_plugin.reporting import restore_messages
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.budgets import SKIP_WINDOW, Budgets
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.files import Checkpoint
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.restorer import is_too_far
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.settings import Settings
from precision_plugin.training.counters import Counters

PERSISTENT = 3
"""After this many dropped steps in a row, suspect the random draw and the size of the weights."""


@dataclass(frozen=True)
class DropHandler:
    """Carries out verdicts, and counts them against `max_skips` and `max_rollbacks`."""

    settings: Settings
    counters: Counters
    precision: Precision
    state: TrainingState
    rollback: RollbackManager
    log: IncidentLog
    failsafe: Failsafe
    guard_state: Callable[[], GuardState]

    def find_nonfinite_state(self, ranks: Ranks) -> DroppedStep | None:
        """Return a rollback if weights, statistics or optimizer state are non-finite on a rank."""
        return self.failsafe.attempt(Means.STATE_CHECK, partial(self._look, ranks), ranks)

    def _look(self, ranks: Ranks) -> DroppedStep | None:
        found = self.rollback.find_nonfinite()
        if ranks.all(found is None):
            return None
        drops = [drop for drop in ranks.gather(found) if drop is not None]
        if whole := [drop for drop in drops if not drop.buffers]:
            return whole[0]
        return replace(drops[0], buffers=tuple(sorted({p for d in drops for p in d.buffers})))

    def escalate(self, drop: DroppedStep) -> DroppedStep:
        """Return a rollback in its place, if steps keep being dropped and the weights are huge."""
        persistent = self.counters.dropped_in_a_row + 1 >= PERSISTENT and not drop.on_weak_evidence
        if drop.action == "rollback" or not persistent:
            return drop
        return self.rollback.check_outgrown(self.counters.step) or drop

    def end_step(self, drop: DroppedStep) -> None:
        """Skip or roll back a step whose traces have been erased."""
        try:
            if drop.buffers:
                self.roll_back(drop)
                self._skip(drop)
            elif drop.on_weak_evidence and drop.action == "rollback" and self._is_spent():
                self.rollback.stop_being_eager(self.counters.step)
                self._skip(drop)
            elif drop.action == "rollback":
                self.roll_back(drop)
            else:
                self._skip(drop)
        finally:
            self.rollback.note_step_ends()
            self.counters.count_dropped(undone=True)

    def roll_back(self, drop: DroppedStep) -> None:
        """Go back to a restore point, or put back only the `buffers` that the drop names."""
        with self._uninterrupted():
            self._roll_back(drop)

    def roll_back_on_request(self) -> int:
        """It spends no budget, and goes however far back the last good state is."""
        drop = DroppedStep("rollback", restore_messages.ASKED_FOR, is_requested=True)
        step = self.counters.step
        with self._uninterrupted():
            point = self._restore(drop, again=False)
            text = messages.rolled_back(drop.cause, point.step, False, 1, False)
            self.log.record(step, "rollback", self._with_source(text, point))
            point.restored_at = step
        return point.step

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        try:
            with interrupt_deferred(), signals_deferred(self.state.ranks):
                yield
        except RecoveryError:  # every rank is about to stop, and no step will end
            self.log.listeners.tell()
            raise

    def _roll_back(self, drop: DroppedStep) -> None:
        counters, settings = self.counters, self.settings
        if drop.buffers and (step := self.rollback.restore_buffers(drop)) is not None:
            text = messages.buffers_restored(drop.cause, len(drop.buffers), step)
            self.log.record(counters.step, "restore", text)
            return
        on_trial, spent = counters.budgets.lr_on_trial, counters.spend_rollback()
        point = self._restore(drop, again=spent > 1)
        step = point.step
        can_back_off = spent <= settings.max_rollbacks and settings.lr_backoff != 1
        if backing_off := can_back_off and (spent > 1 or on_trial):
            counters.back_off()
        factor, for_good = counters.lr_factor if backing_off else 1, backing_off and on_trial
        text = messages.rolled_back(drop.cause, step, drop.may_be_meant, factor, for_good)
        text = self._with_source(text, point)
        self.log.record(counters.step, "rollback", self.rollback.bursts.explain(text))
        is_far, point.restored_at = is_too_far(point, counters.step), counters.step
        if is_far and isinstance(point, Checkpoint):
            text = restore_messages.too_far(point.path, counters.step - step)
            raise RecoveryError(f"step {counters.step}: {drop.cause}\n  {text}")
        if spent > settings.max_rollbacks:
            self._stop(
                f"{spent} rollbacks with no healthy stretch between them "
                f"(max_rollbacks={settings.max_rollbacks}). The latest cause: {drop.cause}\n"
                f"  {messages.advice(self.state.optimizers, counters.lr_factor)}"
            )

    def _is_spent(self) -> bool:
        return self.counters.budgets.rollbacks >= self.settings.max_rollbacks

    def _skip(self, drop: DroppedStep) -> None:
        counters, limit = self.counters, self.settings.max_skips
        self.log.record(
            counters.step, "skip", f"{drop.cause}\n  The step was skipped.", drop.origin
        )
        if drop.on_weak_evidence or self.rollback.is_suspended():
            return
        if (spent := counters.spend_skip()) > limit:
            normal = self.settings.divergence == "warn" or self.rollback.loss_is_normal(
                counters.step
            )
            if not normal or self.find_nonfinite_state(self.state.ranks):
                with self._uninterrupted():
                    self._restore(drop, again=False)
            with self._uninterrupted():
                self._stop(
                    f"{spent} of the last {SKIP_WINDOW:,} steps were skipped (max_skips={limit}). "
                    f"The latest cause: {drop.cause}\n  Fix that, or raise max_skips."
                )

    def _restore(self, drop: DroppedStep, again: bool) -> RestorePoint:
        point = self.rollback.restore(self.counters.step, drop, again)
        saved = point.guard
        self.counters.restore_scale(saved.scale)
        torch.clear_autocast_cache()  # an autocast may be open, with casts of the lost weights
        self.precision.regions.apply(saved.plan)
        self.log.note_promoted(self.counters.step, promoted_in(saved.plan))
        return point

    def _with_source(self, text: str, point: RestorePoint) -> str:
        if not isinstance(point, Checkpoint):
            return text
        left_out = self.rollback.restorer.left_out_of(point)
        return f"{text}\n  {restore_messages.loaded_from(point.path, left_out)}"

    def _stop(self, why: str) -> NoReturn:
        # Whoever resumes it has been told, and starts with full budgets.
        budgets = Budgets(lr_ceiling=self.counters.budgets.lr_ceiling)
        where = self.rollback.save_before_stopping(replace(self.guard_state(), budgets=budgets))
        raise RecoveryError(f"step {self.counters.step}: {why}\n  {where}")
