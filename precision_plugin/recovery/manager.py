"""Keep good states, tell when a run needs one, and put it back."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from precision_plugin.diagnosis.replay import Replay
from precision_plugin.errors import RecoveryError, SettingsError
from precision_plugin.isolation.undo import Undo
from precision_plugin.recovery import checkpoints
from precision_plugin.recovery.divergence import DivergenceTest, margins_needed
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.recovery.guard_state import GuardState
from precision_plugin.recovery.loss_monitor import LossMonitor
from precision_plugin.recovery.snapshots import ReferenceBatch, Snapshot, Snapshots
from precision_plugin.recovery.store import Store
from precision_plugin.recovery.training_state import TrainingState
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import Settings


class RollbackManager:
    """Owns the snapshots, the loss monitors and the folder of checkpoints."""

    def __init__(
        self, state: TrainingState, settings: Settings, capture: Callable[[], Undo]
    ) -> None:
        """`capture` saves all that a forward can change, for the replays that look for evidence."""
        self._state, self._capture = state, capture
        self.snapshots = Snapshots(state, settings)
        self.store: Store | None = None
        self._monitors: dict[Hashable, LossMonitor] = defaultdict(LossMonitor)
        self._latest_monitor = LossMonitor()
        self._rescued = False
        if settings.checkpoint_dir is not None:
            self.store = Store(settings.checkpoint_dir, state.ranks)
            self.store.check_access()

    def loss_is_normal(self, step: int) -> bool:
        """Whether no loss is high. Optimizers may take turns, each with a loss of its own."""
        recent = step - len(self._monitors)
        return not any(each.lasted and each.step >= recent for each in self._monitors.values())

    def snapshot_is_due(self, step: int) -> bool:
        return self.snapshots.due(step) and self.loss_is_normal(step)

    def take_snapshot(self, guard: GuardState) -> None:
        """Copy the state, which the caller has checked."""
        if guard.step == 0 and self.store and (found := self.store.listing()):
            logger.warning("Starting from step 0. guard.resume() would go on from %s.", found[-1])
        self.snapshots.take(guard)

    def note_applied(self, step: int, reference: ReferenceBatch | None) -> None:
        """Count a step towards trusting the newest snapshot, and write that out if it is due."""
        if not self.loss_is_normal(step):
            return
        if (due := self.snapshots.note_healthy(step, reference)) and self.store:
            _, due.writing = self.store.write(due.step, partial(checkpoints.write_part, due.copy))

    def check_divergence(
        self, step: int, loss: float, norm: float, replay: Replay | None, key: Hashable = None
    ) -> DroppedStep | None:
        """Look at a finite loss before its update is applied. `key` tells one loss from another."""
        monitor = self._latest_monitor = self._monitors[key]
        monitor.see(step, loss)
        margins = margins_needed(monitor.lasted)
        if not monitor.lasted or monitor.excess < margins * monitor.margin:
            return None
        if (test := self._test()) is None:
            return None
        found = None if replay is None else test.by_replay(replay, margins)
        if not (test.by_gradient(norm) if found is None else found):
            return None
        cause = messages.diverged(monitor.level, loss, by_replay=found is not None)
        return DroppedStep("rollback", cause)

    def check_overflow(self, replay: Replay | None) -> DroppedStep | None:
        """After an overflow, ask whether the weights have blown up. A promotion would hide that."""
        if (test := self._test()) is None:
            return None
        found = None if replay is None else test.by_replay(replay, margins_needed(lasted=1))
        if found is None and test.outgrown():
            return DroppedStep("rollback", messages.OVERFLOWED_AND_OUTGROWN)
        return DroppedStep("rollback", messages.EXPLODED) if found else None

    def check_before_save(self, step: int, latest: Replay | None) -> DroppedStep | bool:
        """Return why the weights must be rolled back, or else whether they are beyond doubt.

        No loss has yet been computed with them, so their size is a ground for suspicion too.
        """
        if (test := self._test()) is None or (self.loss_is_normal(step) and not test.outgrown()):
            return True
        if latest is None or not test.by_replay(latest, margins_needed(lasted=1)):
            return False
        return DroppedStep("rollback", messages.EXPLODED)

    def weights_have_outgrown(self) -> bool:
        return (test := self._test()) is not None and test.outgrown()

    def restore(self, step: int, cause: str, again: bool) -> GuardState:
        """Put back a good snapshot. Return the scale and promotions that go with it."""
        if (snapshot := self.snapshots.for_rollback(step, again)) is None:
            why = self.snapshots.off or "none had been taken yet"
            raise RecoveryError(f"step {step}: {cause} There is no snapshot to go back to: {why}.")
        self._state.restore(snapshot.copy)
        for monitor in self._monitors.values():
            monitor.lasted = 0
        return snapshot.guard

    def resume(self) -> GuardState | None:
        if self.store is None:
            raise SettingsError("resume() needs the checkpoint_dir setting.")
        parts = self.store.newest_whole()
        return None if parts is None else checkpoints.resume(parts, self._state)

    def reset(self) -> None:
        """Forget the snapshots and the level of the loss, since other weights have been loaded."""
        self._monitors.clear()
        self._latest_monitor = LossMonitor()
        self.snapshots.clear()

    def save_before_stopping(self, guard: GuardState) -> str:
        """Write the present state, which is good. Return a sentence that says where it is."""
        if self.store is None:
            return "The model holds the last good state. Set checkpoint_dir to have it saved."
        snapshot = self.snapshots.take(guard)
        self.snapshots.wait()
        return self._write_now(snapshot, self.store) if snapshot else messages.NOT_SAVED

    def save_after_device_error(self, step: int, fallback_dir: str | None) -> None:
        """After a device assert, save the good snapshot. This must not touch the device."""
        ranks, good = self._state.ranks, self.snapshots.good
        if self._rescued or good is None:
            return
        self._rescued = True
        where = "One rank cannot save by itself. The checkpoints already written are whole."
        if ranks.size == 1:
            store = self.store or Store(
                Path(tempfile.mkdtemp("", "last-good-", fallback_dir)), ranks
            )
            where = self._write_now(good, store)
        logger.error(
            "step %d: the GPU can no longer be used, as after a device-side assert.\n"
            "  A NaN reaching binary_cross_entropy is one cause, a bad index another.\n  %s",
            *(step, where),
            extra={"own": True},
        )

    def finish(self) -> None:
        """Let a write in progress end, and free the snapshots."""
        if self.store is not None:
            self.store.wait()
        self.snapshots.clear()

    def _test(self) -> DivergenceTest | None:
        if (good := self.snapshots.good) is None:
            return None
        self.snapshots.wait()
        allocate = self.snapshots.allocate
        return DivergenceTest(self._state, good, self._latest_monitor, allocate, self._capture)

    def _write_now(self, snapshot: Snapshot, store: Store) -> str:
        path, writing = store.write(snapshot.step, partial(checkpoints.write_part, snapshot.copy))
        if (failure := self._state.ranks.first(writing.result())) is not None:
            return f"{messages.NOT_SAVED} {failure}"
        return f"The last good state is in {path}, where guard.resume() will find it."
