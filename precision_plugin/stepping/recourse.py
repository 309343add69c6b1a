"""The safety net of a run: keeping good states, finding that it needs one, and going back."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from precision_plugin.diagnosis.replay import Replay
from precision_plugin.errors import RecoveryError, SettingsError
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.recovery import checkpoints
from precision_plugin.recovery.budgets import SKIP_WINDOW, Budgets
from precision_plugin.recovery.divergence import Examination, margins_needed
from precision_plugin.recovery.saved import Saved
from precision_plugin.recovery.snapshots import Snapshot, Snapshots, Witness
from precision_plugin.recovery.store import Store
from precision_plugin.recovery.watch import Watch
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.stepping import saving
from precision_plugin.stepping.verdict import Drop

if TYPE_CHECKING:
    from precision_plugin.stepping.supervisor import Supervisor


class Recourse:
    def __init__(self, run: "Supervisor") -> None:
        self.run = run
        self.snapshots = Snapshots(run.state, run.settings)
        self.budgets = Budgets()
        self.lr_factor = 1.0
        self.fallback_dir: Path | None = None
        """Where to save if the device dies and no `checkpoint_dir` is set."""
        self.store: Store | None = None
        self._watches: dict[Hashable, Watch] = defaultdict(Watch)
        self._rescued = False
        if (folder := run.settings.checkpoint_dir) is not None:
            self.store = Store(folder, run.ranks)
            self.store.check_access()

    @property
    def calm(self) -> bool:
        """Whether no loss is high. Optimizers may take turns, each with a loss of its own."""
        recent = self.run.step - len(self._watches)
        return not any(watch.lasted and watch.step >= recent for watch in self._watches.values())

    def before_step(self) -> None:
        run = self.run
        due = self.snapshots.due(run.step) and self.calm
        if run.step == 0 and due and self.store and (found := self.store.listing()):
            logger.warning("Starting from step 0. guard.resume() would go on from %s.", found[-1])
        if (due or not run.state.checked) and run.check_state() and due:
            self.snapshots.take(saving.save(run))

    def note_applied(self, witness: Witness | None) -> None:
        self.budgets.note_applied(self.run.settings.snapshot_every)
        if (
            self.calm
            and (due := self.snapshots.note_healthy(self.run.step, witness))
            and self.store
        ):
            _, due.writing = self.store.write(due.step, partial(checkpoints.write_part, due.copy))

    def judge(
        self, loss: float, norm: float, replay: Replay | None, key: Hashable = None
    ) -> Drop | None:
        """Look at a finite loss before its update is applied. `key` tells one loss from another."""
        watch = self._watches[key]
        watch.see(self.run.step, loss)
        margins = margins_needed(watch.lasted)
        if not watch.lasted or watch.excess < margins * watch.margin:
            return None
        if (examination := self.examination(key)) is None:
            return None
        found = None if replay is None else examination.by_replay(replay, margins)
        if not (examination.by_gradient(norm) if found is None else found):
            return None
        return Drop("rollback", messages.diverged(watch.level, loss, by_replay=found is not None))

    def vet(self, latest: Replay | None) -> bool:
        """Before the weights are saved, roll back if they are damaged. False means doubt remains.

        No loss has yet been computed with them, so their size is a ground for suspicion too.
        """
        if not self.run.check_state() or (examination := self.examination()) is None:
            return True
        if self.calm and not examination.outgrown():
            return True
        if latest is None or not examination.by_replay(latest, margins_needed(lasted=1)):
            return False
        self.roll_back(Drop("rollback", messages.EXPLODED))
        return True

    def examination(self, key: Hashable = None) -> Examination | None:
        run, good = self.run, self.snapshots.good
        if good is None:
            return None
        self.snapshots.wait()
        watch = self._watches.get(key, Watch())
        return Examination(run.state, good, watch, self.snapshots.allocate, run.capture_all)

    def skip(self, drop: Drop) -> None:
        run, limit = self.run, self.run.settings.max_skips
        run.log.record(run.step, "skip", f"{drop.cause}\n  The step was skipped.", drop.origin)
        if (spent := self.budgets.spend_skip(run.step)) > limit:
            if not self.calm or run.find_poison(run.ranks):
                self._restore(drop, again=False)
            self._give_up(
                f"{spent} of the last {SKIP_WINDOW:,} steps were skipped (max_skips={limit}). "
                f"The latest cause: {drop.cause}\n  Fix that, or raise max_skips."
            )

    def roll_back(self, drop: Drop) -> None:
        run, settings = self.run, self.run.settings
        spent = self.budgets.spend_rollback()
        snapshot = self._restore(drop, again=spent > 1)
        backing_off = 1 < spent <= settings.max_rollbacks and settings.lr_backoff != 1
        self.lr_factor *= settings.lr_backoff if backing_off else 1
        text = messages.rolled_back(drop.cause, snapshot.step, self.lr_factor if backing_off else 1)
        run.log.record(run.step, "rollback", text)
        if spent > settings.max_rollbacks:
            self._give_up(
                f"{spent} rollbacks with no healthy stretch between them "
                f"(max_rollbacks={settings.max_rollbacks}). The latest cause: {drop.cause}\n"
                f"  {messages.advice(run.state.optimizers, self.lr_factor)}"
            )

    def resume(self) -> Saved | None:
        if self.store is None:
            raise SettingsError("resume() needs the checkpoint_dir setting.")
        self.run.adopt_newcomers()
        parts = self.store.newest_whole()
        return None if parts is None else checkpoints.resume(parts, self.run.state)

    def start_from(self, saved: Saved) -> None:
        self.budgets = saved.budgets.copy()
        self.lr_factor = saved.lr_factor if self.run.settings.lr_backoff != 1 else 1.0
        if self.lr_factor != 1:
            logger.warning("%s lr_backoff=1 would end that.", messages.backed_off(self.lr_factor))
        self._watches.clear()
        self.snapshots.clear()

    def rescue(self) -> None:
        """After a device assert, save the good snapshot. This must not touch the device."""
        run, good = self.run, self.snapshots.good
        if self._rescued or good is None:
            return
        self._rescued = True
        where = "One rank cannot save by itself. The checkpoints already written are whole."
        if run.ranks.size == 1:
            folder = self.fallback_dir or Path(tempfile.gettempdir())
            store = self.store or Store(Path(tempfile.mkdtemp("", "last-good-", folder)), run.ranks)
            where = self._save(good, store)
        logger.error(
            "step %d: the GPU can no longer be used, as after a device-side assert.\n"
            "  A NaN reaching binary_cross_entropy is one cause, a bad index another.\n  %s",
            *(run.step, where),
            extra={"own": True},
        )

    def finish(self) -> None:
        """Let a write in progress end, and free the snapshots."""
        if self.store is not None:
            self.store.wait()
        self.snapshots.clear()

    def _restore(self, drop: Drop, again: bool) -> Snapshot:
        run = self.run
        if (snapshot := self.snapshots.for_rollback(run.step, again)) is None:
            why = self.snapshots.off or "none had been taken yet"
            raise RecoveryError(
                f"step {run.step}: {drop.cause} There is no snapshot to go back to: {why}."
            )
        run.state.restore(snapshot.copy)
        run.scale = snapshot.guard.scale
        run.regions.apply(snapshot.guard.plan)
        run.log.note_promoted(run.step, promoted_in(run.regions.plan))
        for watch in self._watches.values():
            watch.lasted = 0
        return snapshot

    def _give_up(self, why: str) -> NoReturn:
        run = self.run
        where = "The model holds the last good state. Set checkpoint_dir to have it saved."
        if self.store is not None:
            # Whoever resumes it has been told, and starts with full budgets.
            snapshot = self.snapshots.take(replace(saving.save(run), budgets=Budgets()))
            self.snapshots.wait()
            where = self._save(snapshot, self.store) if snapshot else messages.NOT_SAVED
        raise RecoveryError(f"step {run.step}: {why}\n  {where}")

    def _save(self, snapshot: Snapshot, store: Store) -> str:
        path, writing = store.write(snapshot.step, partial(checkpoints.write_part, snapshot.copy))
        if (failure := self.run.ranks.first(writing.result())) is not None:
            return f"{messages.NOT_SAVED} {failure}"
        return f"The last good state is in {path}, where guard.resume() will find it."
