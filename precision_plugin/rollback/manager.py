"""Keep good states, tell when a run needs one, and put it back."""

import logging
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from precision_plugin.base.ranks import ALONE
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.replay.replay import Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import restore_messages
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.rollback.checkpointer import Checkpointer
from precision_plugin.rollback.detector import DivergenceDetector, Evidence
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.keeper import Keeper
from precision_plugin.rollback.latecomers import Latecomers
from precision_plugin.rollback.reader import Reader
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.restorer import Restorer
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
        log: IncidentLog,
    ) -> None:
        """`capture` saves all that a forward can change, for the replays that look for evidence."""
        self._state, self._mode = state, settings.divergence
        self._guard_state, self._failsafe, self._log = guard_state, failsafe, log
        self.snapshots = Snapshots(state, settings)
        self._edits = WeightEdits(lambda: [] if self.snapshots.off else state.optimized())
        state.ranks.news["edit"] = self._edits.is_deliberate
        self._detector = DivergenceDetector(state, self.snapshots, self._mode, capture, self._warn)
        self.bursts = self._detector.bursts
        self.keeper = Keeper(state, self.snapshots, guard_state, failsafe)
        self.files = files = self.keeper.files
        self._checkpointer = Checkpointer(state, settings, files, self.keeper.hold)
        self.store = self._checkpointer.store
        self.restorer = Restorer(state, self.snapshots, files, self._checkpointer)
        self.latecomers = Latecomers(state, self.snapshots, files)
        self.is_suspended: Callable[[], bool] = bool
        """Whether the run is diverging on purpose, as in a sweep of the learning rate."""
        self._warned_at: int | None = None
        """The step of the snapshot that was the good one at the latest warning."""
        self._rescued = False
        self._announced: tuple[int, bool] | None = None

    def use_reader(self, reader: Reader | None) -> None:
        """Say how the framework's checkpoints are loaded, if they can be."""
        self.files.reader = reader
        if reader is not None and self.snapshots.off:
            self.snapshots.sketch_if_turned_off()
            self._edits.reset()

    # Around each step.

    def note_step_begins(self, step: int) -> None:
        self.keeper.has_doubt = False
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
        return due and self._may_take_snapshot()

    def _may_take_snapshot(self) -> bool:
        if self.is_suspended() or self._failsafe.has_given_up(Means.SNAPSHOT):
            return False
        if self.snapshots.room.snapshots == 1 and self.snapshots.whole:  # it would be overwritten
            edits = self._edits
            return self._state.ranks.all(not (edits.were_jolted() or edits.is_deliberate()))
        return True

    def take_snapshot(self, guard: GuardState) -> None:
        """Copy the state, which the caller has checked."""
        if not self._failsafe.attempt(Means.SNAPSHOT, partial(self._take_snapshot, guard)):
            self.snapshots.forget_failed(guard.step)

    def _take_snapshot(self, guard: GuardState) -> bool:
        normal = self.loss_is_normal(guard.step)
        if normal and (waiting := self.snapshots.on_trial) is not None:
            self._checkpointer.write_if_owed(waiting)
        self._state.buffer_writes.watch(self._state.tree.modules.items())
        self.latecomers.find_averages()
        if snapshot := self.snapshots.take(guard, self._checkpointer.generators_after_step):
            snapshot.in_doubt = not normal
            self._announce()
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
        if self.restorer.is_half_done:
            return DroppedStep("rollback", messages.INTERRUPTED)
        (name, buffers), ranks = self._state.find_nonfinite(), self._state.ranks
        if name is None and not buffers:
            return None
        where = f" on rank {ranks.rank}" if ranks.size > 1 else ""
        cause = f"{name or buffers[0].partition('/')[2]} is no longer finite{where}."
        return DroppedStep(
            "rollback", cause, is_not_finite=True, buffers=() if name else (*buffers,)
        )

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
        drop = self._failsafe.attempt(Means.DIVERGENCE_CHECK, check, routine=True)
        if self.files.on_trial or self.keeper.hold.levels is not None:
            self.keeper.note_loss(step, loss, key)
        return drop and self._if_possible(step, drop)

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
        drop = self._detector.check_loss(step, loss, norm, evidence, key)
        if drop is None and (burst := self.bursts.current) and burst.begins_calmly_at(step):
            self._secure_before_burst(step)
        return drop

    def check_overflow(self, step: int, replay: Replay | None) -> DroppedStep | None:
        """After an overflow, ask whether the weights have blown up. A promotion would hide that."""
        if self.is_suspended() or self._awaits_acceptance():
            return None
        drop = self._look(partial(self._detector.check_overflow, step, replay))
        return drop and self._if_possible(step, drop)

    def check_outgrown(self, step: int) -> DroppedStep | None:
        """After several dropped steps in a row, ask whether the weights are far too large."""
        if self.is_suspended() or self._awaits_acceptance():
            return None
        drop = self._look(partial(self._detector.check_outgrown, step))
        return drop and self._if_possible(step, drop)

    def check_before_save(self, step: int, latest: Replay | None) -> DroppedStep | None:
        """Return why the weights must be rolled back, or else note whether they are in doubt.

        No loss has yet been computed with them, so their size is a ground for suspicion too.
        """
        self.keeper.has_doubt = False
        if self.is_suspended():
            return None
        if self._awaits_acceptance():  # or they are an average, swapped in only to be saved
            self.keeper.has_doubt = not self._state.ranks.all(not self.looks_wrong(step))
            return None
        verdict = self._look(partial(self._detector.check_before_save, step, latest))
        self._edits.note_own_writes()
        if isinstance(verdict, DroppedStep) and self._if_possible(step, verdict):
            return verdict
        # With no check, rotation is stock's.
        self.keeper.has_doubt = bool(self._look(partial(self._is_in_doubt, step)))
        return None

    def looks_wrong(self, step: int) -> bool:
        """Judge the weights without the other ranks. A hard batch is no ground for doubt."""
        is_blamed = not self.loss_is_normal(step) and self._detector.blames_updates
        return is_blamed or self._edits.were_jolted()

    def _is_in_doubt(self, step: int) -> bool:
        is_wreck = self.snapshots.good is not None and self._detector.is_wreck(math.inf, None)
        return not self._state.ranks.all(not (is_wreck or self.looks_wrong(step)))

    def stop_being_eager(self, step: int) -> None:
        self._detector.stop_being_eager(step)

    # Going back.

    def restore(self, step: int, drop: DroppedStep, again: bool) -> RestorePoint:
        """Put back a good state. Its `guard` has the scale and promotions that go with it."""
        point = self.restorer.restore(step, drop, again)
        self._detector.note_rollback()
        self.bursts.note_rollback(may_be_its_doing=not drop.is_requested)
        self._edits.note_rollback()
        self.keeper.has_doubt = False
        if isinstance(point, Snapshot):
            self.snapshots.note_restored(point, step)
            return point
        # Later sketches are of weights that are gone, so the loss is judged against these.
        self.snapshots.clear()
        self.take_snapshot(
            replace(self._guard_state(), scale=point.guard.scale, plan=point.guard.plan)
        )
        if (good := self.snapshots.good) is not None:
            good.baselines, good.in_doubt = dict(point.baselines), False
        return point

    def restore_buffers(self, drop: DroppedStep) -> int | None:
        """Put back spoilt running statistics alone, if possible. Return the step they are from."""
        self.snapshots.wait()
        snapshot = self.snapshots.on_trial or self.snapshots.good
        if snapshot is None or not snapshot.copy.places.keys() >= set(drop.buffers):
            return None
        self._state.restore_buffers(snapshot.copy, drop.buffers)
        return snapshot.step

    def resume(self, load_guard: Callable[[GuardState], None]) -> int | None:
        """Load the newest whole checkpoint of ours, and return its step."""
        self.find_averages()
        if (resumed := self._checkpointer.resume()) is None:
            return None
        path, guard = resumed
        load_guard(guard)
        self._checkpointer.note_restore_point(path, guard, [])
        return guard.step

    # Starting again, and ending.

    def take_in_objects(self, labels: Collection[str]) -> None:
        self._failsafe.attempt(Means.SNAPSHOT, partial(self.latecomers.add_objects, labels), ALONE)

    def find_averages(self) -> None:
        self._failsafe.attempt(Means.SNAPSHOT, self.latecomers.find_averages, ALONE)

    def take_in_weights(self, names: Collection[str], guard: GuardState) -> None:
        """They have been unfrozen or added, and no update has changed them yet."""
        self._edits.reset()
        add = partial(self.latecomers.add_weights, names, guard)
        if not self._failsafe.attempt(Means.SNAPSHOT, add):
            self.forget_snapshots(guard.step)

    def forget_snapshots(self, step: int) -> None:
        """They no longer cover the state. One that was on its way to the disk still gets there."""
        self._clear_snapshots(step)
        self._edits.reset()

    def accept(self, step: int) -> None:
        """Take the present weights, and the loss that they will have, as the new start."""
        self.forget_snapshots(step)
        self.files.stop_loading()
        self._detector.reset()

    def reset(self, loaded: GuardState | None = None) -> None:
        """Forget the restore points and the level of the loss, since other weights were loaded."""
        self._detector.reset()
        self._checkpointer.reset()
        self.restorer.is_half_done = False
        self.snapshots.clear()
        self._edits.reset()
        self.keeper.reset()
        self._warned_at = None
        if loaded is not None:
            self.keeper.load(loaded)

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
        if already or (good := self.snapshots.for_rescue()) is None:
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
        """No next step would notice it. The ranks meet only if there is some: one may end alone."""
        has_files = any(each.may_be_loaded for each in self.files.saved)
        is_out_of_reach = self._rescued or self._state.ranks.are_out_of_step
        if is_out_of_reach or (self.snapshots.good is None and not has_files):
            return None
        damage = self._failsafe.attempt(Means.STATE_CHECK, self.find_nonfinite, ALONE)
        if damage is None or self.restorer.has_failed:
            return None
        if self._state.ranks.all_come():
            return self._state.ranks.broadcast_object(damage)
        text = restore_messages.NOT_FINITE_AT_THE_END
        logger.error("%s %s", damage.cause, text, extra={"own": True})
        return None

    def finish(self, guard: GuardState) -> None:
        """Write the checkpoint that is due, and free the snapshots. No rank waits for another."""
        allocate, began = self.snapshots.allocate, self.snapshots.last_step
        self.forget_snapshots(guard.step)
        due = began != guard.step and self._checkpointer.is_asked_for(guard.step)
        if due and not self._state.ranks.are_out_of_step and self._is_sound(guard.step):
            write = partial(self._checkpointer.write_last, guard, allocate)
            self._failsafe.attempt(Means.SNAPSHOT, write, ALONE)
        if self.store is not None:
            self.store.wait()
        self.files.end_trials(self.files.on_trial)
        self.files.stop_loading()

    def _if_possible(self, step: int, drop: DroppedStep) -> DroppedStep | None:
        """With nowhere to go back to, finite weights go on as in stock, and get a warning."""
        if drop.action != "rollback" or self.restorer.has_good_point():
            return drop
        self._warn(step, step, f"{drop.cause}\n  {restore_messages.NOWHERE}")
        return None

    def _announce(self) -> None:
        """Say what a rollback would go back to, at the first snapshot and if that changes."""
        room, reader = self.snapshots.room, self.files.reader
        before, self._announced = self._announced, (room.snapshots, room.folder is None)
        if before != self._announced:
            files = reader.describe() if reader is not None and not room.snapshots else None
            steps = self.snapshots.most_steps_lost
            text = restore_messages.in_force(room.snapshots, steps, room.folder, room.lack, files)
            logger.log(logging.WARNING if room.is_short else logging.INFO, "%s", text)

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
        self.files.stop_loading()
        self._detector.reset()
        logger.info("step %d: %s", step, messages.EDIT_ACCEPTED)
        if ranks.all(spoilt is None):
            self.take_snapshot(self._guard_state())

    def _secure_before_burst(self, step: int) -> None:
        """Have a snapshot from just before the rate jumps, so that going back costs little."""
        snapshots, ranks = self.snapshots, self._state.ranks
        if snapshots.off or not self.loss_is_normal(step):
            return
        if not (self._may_take_snapshot() and ranks.all(not self.find_nonfinite())):
            return
        if snapshots.on_trial is None:
            self.take_snapshot(self._guard_state())
        if (newest := snapshots.on_trial) is not None:
            newest.steps_until_trusted = 1  # the steps that follow say nothing about it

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
            snapshot.steps_until_trusted, snapshot.is_proven = 0, True
            self._detector.note_trusted(snapshot, step)

    def _warn(self, step: int, first_step: int, cause: str) -> None:
        """Warn once for each snapshot, and hold the last checkpoint from before `first_step`.

        An earlier hold stands until the loss has come back to where it was then.
        """
        if (good := self.snapshots.good) is None or good.step == self._warned_at:
            return
        self._warned_at, held = good.step, None
        if self.keeper.begin_hold(first_step, good.baselines):
            if (waiting := self.snapshots.on_trial) is not None and waiting.step < first_step:
                self._checkpointer.write_if_owed(waiting)
            held = self.store.hold(first_step - 1) if self.store else None
        self._log.record(step, "warning", messages.may_be_diverging(cause, self._mode, held))
