"""Act on a dropped step: skip it, roll back, or stop the run when a budget is spent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from precision_plugin.errors import RecoveryError
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.ranks import Ranks
from precision_plugin.recovery.budgets import SKIP_WINDOW, Budgets
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.recovery.guard_state import GuardState
from precision_plugin.recovery.manager import RollbackManager
from precision_plugin.recovery.training_state import TrainingState
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.runtime.precision import Precision
from precision_plugin.runtime.run_state import RunState
from precision_plugin.settings import Settings

PERSISTENT = 3
"""After this many dropped steps in a row, suspect the random draw and the size of the weights."""


@dataclass(frozen=True)
class DropHandler:
    """Carries out verdicts, and counts them against `max_skips` and `max_rollbacks`."""

    settings: Settings
    run: RunState
    precision: Precision
    state: TrainingState
    rollback: RollbackManager
    log: IncidentLog
    guard_state: Callable[[], GuardState]

    def find_nonfinite_state(self, ranks: Ranks) -> DroppedStep | None:
        """Return a rollback if a weight, a buffer or optimizer state is non-finite on any rank."""
        name, world = self.state.first_nonfinite(), self.state.ranks
        where = f" on rank {world.rank}" if world.size > 1 else ""
        found = DroppedStep("rollback", f"{name} is no longer finite{where}.") if name else None
        return ranks.first(found)

    def end_step(self, drop: DroppedStep) -> None:
        """Act on the verdict of a step whose traces have been erased."""
        try:
            persistent = self.run.dropped_in_a_row + 1 >= PERSISTENT
            if drop.action == "rollback":
                self.roll_back(drop)
            elif persistent and self.rollback.weights_have_outgrown():
                self.roll_back(DroppedStep("rollback", messages.OUTGROWN))
            elif drop.action == "skip":
                self._skip(drop)
            else:
                self.log.record(self.run.step, drop.action, drop.cause)
        finally:
            self.run.count_dropped()

    def roll_back(self, drop: DroppedStep) -> None:
        run, settings = self.run, self.settings
        spent = run.spend_rollback()
        step = self._restore(drop, again=spent > 1)
        backing_off = 1 < spent <= settings.max_rollbacks and settings.lr_backoff != 1
        if backing_off:
            run.back_off()
        text = messages.rolled_back(drop.cause, step, run.lr_factor if backing_off else 1)
        self.log.record(run.step, "rollback", text)
        if spent > settings.max_rollbacks:
            self._stop(
                f"{spent} rollbacks with no healthy stretch between them "
                f"(max_rollbacks={settings.max_rollbacks}). The latest cause: {drop.cause}\n"
                f"  {messages.advice(self.state.optimizers, run.lr_factor)}"
            )

    def _skip(self, drop: DroppedStep) -> None:
        run, limit = self.run, self.settings.max_skips
        self.log.record(run.step, "skip", f"{drop.cause}\n  The step was skipped.", drop.origin)
        if (spent := run.spend_skip()) > limit:
            normal = self.rollback.loss_is_normal(run.step)
            if not normal or self.find_nonfinite_state(self.state.ranks):
                self._restore(drop, again=False)
            self._stop(
                f"{spent} of the last {SKIP_WINDOW:,} steps were skipped (max_skips={limit}). "
                f"The latest cause: {drop.cause}\n  Fix that, or raise max_skips."
            )

    def _restore(self, drop: DroppedStep, again: bool) -> int:
        """Go back to a snapshot, and return its step."""
        saved = self.rollback.restore(self.run.step, drop.cause, again)
        self.run.restore_scale(saved.scale)
        self.precision.regions.apply(saved.plan)
        self.log.note_promoted(self.run.step, promoted_in(saved.plan))
        return saved.step

    def _stop(self, why: str) -> NoReturn:
        # Whoever resumes it has been told, and starts with full budgets.
        where = self.rollback.save_before_stopping(replace(self.guard_state(), budgets=Budgets()))
        raise RecoveryError(f"step {self.run.step}: {why}\n  {where}")
