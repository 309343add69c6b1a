"""Keep good states, tell when a run needs one, and put it back."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import NoReturn, TypeVar

from precision_plugin.base.ranks import ALONE
from precision_plugin.errors import RecoveryError
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.replay.replay import Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.checkpointer import Checkpointer
from precision_plugin.rollback.detector import DivergenceDetector, Evidence
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.hold import Hold
from precision_plugin.rollback.loss_rise import Baseline
from precision_plugin.rollback.snapshots import ReferenceBatch, Snapshot, Snapshots
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_edits import WeightEdits
from precision_plugin.settings import Settings

T = TypeVar("T")


class RollbackManager:
    """Ties together the snapshots, the detector of divergence and the checkpoints."""

    def __init__(
        self,
        state: TrainingState,
        settings: Settings,
        capture: Callable[[], Undo],
        guard_state: Callable[[], GuardState],
        failsafe: Failsafe,
    ) -> None:
        """`capture` saves all that a forward can change, for the replays that look for evidence."""
        self._state, self._mode = state, settings.divergence
        self._guard_state, self._failsafe = guard_state, failsafe
        self.snapshots = Snapshots(state, settings)
        self._edits = WeightEdits(lambda: [] if self.snapshots.off else state.optimized())
        state.ranks.news["edit"] = self._edits.is_deliberate
        self._detector = DivergenceDetector(state, self.snapshots, self._mode, capture, self._warn)
        self._checkpointer = Checkpointer(state, settings)
        self.store = self._checkpointer.store
        self.hold = Hold()
        self.is_suspended: Callable[[], bool] = bool
        """Whether the run is diverging on purpose, as in a sweep of the learning rate."""
        self._held_baselines: dict[Hashable, Baseline] = {}
        self._warned_at: int | None = None
        """The step of the snapshot that was the good one at the latest warning."""
        self._rescued = False
        self.is_half_restored = False
        """Whether a rollback was cut short, as by Ctrl-C, and has left a mix of two states."""

    # Around each step.

    def note_step_begins(self, step: int) -> None:
        self._checkpointer.note_step_begins(step)
        self._state.buffer_writes.note_step_begins()
        self._edits.note_step_begins()

    def run_update(self, step: Callable[[], T]) -> T:
        """Call an optimizer's step. Any other change of the weights is an edit of the user's."""
        return self._edits.run_update(step)

    def note_step_ends(self) -> None:
        self._checkpointer.note_step_ends()
        self._state.buffer_writes.note_step_ends()
        self._edits.note_own_writes()

    def loss_is_normal(self, step: int) -> bool:
        return self._detector.loss_is_normal(step)

    def snapshot_is_due(self, step: int) -> bool:
        """One for a checkpoint is never put off, so that it is of the step that was asked for."""
        asked = self._checkpointer.is_asked_for(step) and self.snapshots.last_step != step
        due = asked or (self.snapshots.due(step) and self.loss_is_normal(step))
        return due and not (self.is_suspended() or self._failsafe.has_given_up(Means.SNAPSHOT))

    def take_snapshot(self, guard: GuardState) -> None:
        """Copy the state, which the caller has checked."""
        if not self._failsafe.attempt(Means.SNAPSHOT, partial(self._take_snapshot, guard)):
            self.snapshots.forget_failed(guard.step)

    def _take_snapshot(self, guard: GuardState) -> bool:
        normal = self.loss_is_normal(guard.step)
        if normal and (waiting := self.snapshots.on_trial) is not None:
            self._checkpointer.write_if_owed(waiting)
        self._state.buffer_writes.watch(self._state.tree.modules.items())
        if snapshot := self.snapshots.take(guard, self._checkpointer.generators_after_step):
            snapshot.in_doubt = not normal
        return True

    def note_applied(self, step: int, reference: ReferenceBatch | None) -> None:
        """Count a step towards trusting the newest snapshot, and write that out if it is due."""
        if self._edits.awaits_update:  # a hook has gone past us to the bare optimizer
            self._edits.note_update()
        self.note_step_ends()
        if self.loss_is_normal(step) and (newest := self.snapshots.note_healthy(step, reference)):
            end_trial = partial(self._end_trial, newest, step)
            self._failsafe.attempt(Means.SNAPSHOT, end_trial, routine=True)

    # Verdicts.

    def find_nonfinite(self) -> DroppedStep | None:
        """Look at this rank's state."""
        if self.is_suspended():
            return None
        if self.is_half_restored:
            return DroppedStep("rollback", messages.INTERRUPTED)
        (name, buffers), ranks = self._state.find_nonfinite(), self._state.ranks
        if name is None and not buffers:
            return None
        where = f" on rank {ranks.rank}" if ranks.size > 1 else ""
        cause = f"{name or buffers[0].partition('/')[2]} is no longer finite{where}."
        return DroppedStep("rollback", cause, buffers=() if name else (*buffers,))

    def check_divergence(
        self,
        step: int,
        loss: float,
        norm: float,
        evidence: Evidence,
        key: Hashable = None,
    ) -> DroppedStep | None:
        """Look at a finite loss before its update is applied. `key` tells one loss from another."""
        if self.is_suspended():
            return None
        check = partial(self._check_divergence, step, loss, norm, evidence, key)
        return self._failsafe.attempt(Means.DIVERGENCE_CHECK, check, routine=True)

    def _check_divergence(
        self, step: int, loss: float, norm: float, evidence: Evidence, key: Hashable
    ) -> DroppedStep | None:
        ranks = self._state.ranks
        if self._detector.is_high(loss, key):
            edited = self._is_edited()
        else:  # a healthy step neither waits for the device nor asks the other ranks
            may_be = ranks.size == 1 or ranks.heard_news
            edited = may_be and not ranks.all(not self._edits.is_deliberate())
        if edited and not self._detector.is_wreck(loss, key):
            self._accept_edit(step)
        return self._detector.check_loss(step, loss, norm, evidence, key)

    def check_overflow(self, step: int, replay: Replay | None) -> DroppedStep | None:
        """After an overflow, ask whether the weights have blown up. A promotion would hide that."""
        if self.is_suspended() or self._awaits_acceptance():
            return None
        return self._look(partial(self._detector.check_overflow, step, replay))

    def check_outgrown(self, step: int) -> DroppedStep | None:
        """After several dropped steps in a row, ask whether the weights are far too large."""
        if self.is_suspended() or self._awaits_acceptance():
            return None
        return self._look(partial(self._detector.check_outgrown, step))

    def check_before_save(self, step: int, latest: Replay | None) -> DroppedStep | bool:
        """Return why the weights must be rolled back, or else whether they are beyond doubt.

        No loss has yet been computed with them, so their size is a ground for suspicion too.
        """
        if self.is_suspended():
            return True
        if self._awaits_acceptance():  # or they are an average, swapped in only to be saved
            return self.loss_is_normal(step)
        verdict = self._look(partial(self._detector.check_before_save, step, latest))
        self._edits.note_own_writes()
        return True if verdict is None else verdict  # with no check, rotation is stock's

    def stop_being_eager(self, step: int) -> None:
        self._detector.stop_being_eager(step)

    # Going back.

    def restore(self, step: int, cause: str, again: bool) -> GuardState:
        """Put back a good snapshot. Return the scale and promotions that go with it."""
        snapshot = self.snapshots.for_rollback(step, again) or self._fail(step, cause)
        self.is_half_restored = True
        self._state.restore(snapshot.copy)
        self.is_half_restored = False
        self._detector.note_rollback()
        self._edits.note_update()
        return snapshot.guard

    def restore_buffers(self, step: int, drop: DroppedStep) -> int:
        """Put back spoilt running statistics, and return the step that they are from."""
        self.snapshots.wait()
        snapshot = self.snapshots.on_trial or self.snapshots.good
        if snapshot is None or not snapshot.copy.places.keys() >= set(drop.buffers):
            self._fail(step, drop.cause)
        self._state.restore_buffers(snapshot.copy, drop.buffers)
        return snapshot.step

    def resume(self) -> GuardState | None:
        return self._checkpointer.resume()

    # Starting again, and ending.

    def forget_snapshots(self, step: int) -> None:
        """They no longer cover the state. One that was on its way to the disk still gets there."""
        self._clear_snapshots(step)
        self._edits.reset()

    def accept(self, step: int) -> None:
        """Take the present weights, and the loss that they will have, as the new start."""
        self.forget_snapshots(step)
        self._detector.reset()

    def reset(self) -> None:
        """Forget the snapshots and the level of the loss, since other weights have been loaded."""
        self._detector.reset()
        self._checkpointer.reset()
        self.is_half_restored = False
        self.snapshots.clear()
        self._edits.reset()
        self._warned_at = None

    def save_before_stopping(self, guard: GuardState) -> str:
        """Write the present state, which is good. Return a sentence that says where it is."""
        if self.store is None:
            return "The model holds the last good state. Set checkpoint_dir to have it saved."
        snapshot = self.snapshots.take(guard, self._checkpointer.generators_after_step)
        self.snapshots.wait()
        return self._checkpointer.write_now(snapshot) if snapshot else messages.NOT_SAVED

    def save_after_device_error(self, step: int, fallback_dir: str | None) -> None:
        """After a device assert, save the good snapshot. This must not touch the device."""
        already, self._rescued = self._rescued, True
        if already or (good := self.snapshots.good) is None:
            return
        where = "One rank cannot save by itself. The checkpoints already written are whole."
        if self._state.ranks.size == 1:
            where = self._checkpointer.write_now(good, fallback_dir)
        logger.error(
            "step %d: the GPU can no longer be used, as after a device-side assert.\n"
            "  A NaN reaching binary_cross_entropy is one cause, a bad index another.\n  %s",
            *(step, where),
            extra={"own": True},
        )

    def find_damage_at_the_end(self) -> DroppedStep | None:
        """No next step would notice it. Several ranks cannot roll back, since none may wait."""
        if self._state.ranks.size > 1 or self._rescued or self.snapshots.good is None:
            return None
        return self._failsafe.attempt(Means.STATE_CHECK, self.find_nonfinite)

    def finish(self, guard: GuardState) -> None:
        """Write the checkpoint that is due, and free the snapshots. No rank waits for another."""
        allocate, began = self.snapshots.allocate, self.snapshots.last_step
        self.forget_snapshots(guard.step)
        due = began != guard.step and self._checkpointer.is_asked_for(guard.step)
        if due and self._is_sound(guard.step):
            write = partial(self._checkpointer.write_last, guard, allocate)
            self._failsafe.attempt(Means.SNAPSHOT, write, ALONE)
        if self.store is not None:
            self.store.wait()

    def _look(self, check: Callable[[], T]) -> T | None:
        return self._failsafe.attempt(Means.DIVERGENCE_CHECK, check)

    def _clear_snapshots(self, step: int) -> None:
        waiting = self.snapshots.on_trial
        if waiting is not None and self.loss_is_normal(step) and not self._rescued:
            self.snapshots.wait()
            self._checkpointer.write_if_owed(waiting, together=False)
        self.snapshots.clear()

    def _is_edited(self) -> bool:
        """Whether the user has loaded or reset weights since the last update, on any rank."""
        return not self._state.ranks.all(not self._edits.is_deliberate_by_now())

    def _awaits_acceptance(self) -> bool:
        """Whether the weights are the user's, whatever their first finite loss turns out to be."""
        return self._is_edited() and not self._detector.is_wreck(math.inf, key=None)

    def _accept_edit(self, step: int) -> None:
        """As `accept`, with a snapshot at once: the coming update may be the one that fails."""
        ranks, spoilt = self._state.ranks, self.find_nonfinite()
        if not ranks.all(spoilt is None or bool(spoilt.buffers)):
            return
        self._clear_snapshots(step)
        self._detector.reset()
        logger.info("step %d: %s", step, messages.EDIT_ACCEPTED)
        if ranks.all(spoilt is None):
            self.take_snapshot(self._guard_state())

    def _is_sound(self, step: int) -> bool:
        """A high loss that nothing blames on the updates is a hard batch, and no reason to wait."""
        if self._rescued or self.is_suspended():
            return False
        if not self.loss_is_normal(step) and self._detector.blames_updates:
            logger.warning("step %d: %s", step, messages.LAST_NOT_SAVED)
            return False
        return self._failsafe.attempt(Means.STATE_CHECK, self.find_nonfinite, ALONE) is None

    def _end_trial(self, snapshot: Snapshot, step: int) -> None:
        damaged = self._detector.is_damaged(snapshot, step)
        if not damaged:
            self._checkpointer.write_if_owed(snapshot)
        if damaged or (snapshot.in_doubt and snapshot is not self.snapshots.good):
            self.snapshots.discard_newest()
        else:
            snapshot.steps_until_trusted = 0
            self._detector.note_trusted(snapshot, step)

    def _warn(self, step: int, first_step: int, cause: str) -> None:
        """Warn once for each snapshot, and hold the last checkpoint from before `first_step`.

        An earlier hold stands until the loss has come back to where it was then.
        """
        if (good := self.snapshots.good) is None or good.step == self._warned_at:
            return
        self._warned_at, held = good.step, None
        then, now = self._held_baselines, good.baselines
        if not any(then[key].is_raised(now[key].level) for key in then.keys() & now.keys()):
            self._held_baselines, self.hold.before_step = now, first_step
            if (waiting := self.snapshots.on_trial) is not None and waiting.step < first_step:
                self._checkpointer.write_if_owed(waiting)
            held = self.store.hold(first_step - 1) if self.store else None
        logger.warning("%s", messages.may_be_diverging(step, cause, self._mode, held))

    def _fail(self, step: int, cause: str) -> NoReturn:
        why = self.snapshots.off or "none had been taken yet"
        raise RecoveryError(f"step {step}: {cause} There is no snapshot to go back to: {why}.")
