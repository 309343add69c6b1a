"""Follow a framework's saves and resumes, and say which of them are not known to be good.

One is in doubt if it is saved:

- when the loss is raised and the gradient blames the updates, or the weights have grown fourfold
- after a *jolt*: one of the last three updates was ten times the usual size, and they moved the
  weights by a fifth
- from a signal handler, where nothing can be checked

It becomes good if the next five losses are mostly normal. So a healthy run whose very last save
follows a jolt keeps one file more than stock.
"""

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial

from precision_plugin.base.ranks import ALONE
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.rollback.files import Checkpoint, CheckpointFiles
from precision_plugin.rollback.guard_state import GuardState, SavedHold
from precision_plugin.rollback.hold import Hold
from precision_plugin.rollback.loss_rise import Baseline
from precision_plugin.rollback.snapshots import Snapshots
from precision_plugin.rollback.training_state import TrainingState

FilePath = str | os.PathLike[str]


class Keeper:
    """What an adapter calls around a save, after `Run.before_save`. See [Note: keeping files]."""

    def __init__(
        self,
        state: TrainingState,
        snapshots: Snapshots,
        guard_state: Callable[[], GuardState],
        failsafe: Failsafe,
    ) -> None:
        self._state, self._snapshots = state, snapshots
        self._guard_state, self._failsafe = guard_state, failsafe
        self.files, self.hold = CheckpointFiles(state), Hold()
        self.has_doubt = False
        """Whether the weights looked wrong before the latest save, with no step since."""

    @property
    def would_save_good(self) -> bool:
        return not self.has_doubt and self.hold.levels is None

    def make_way(self, path: FilePath) -> None:
        """Call just before the framework writes to `path`."""
        if not self.would_save_good:
            self._attempt(partial(self.files.make_way, path))

    def note_saved(self, path: FilePath, has_optimizer: bool = True) -> None:
        """Call straight after it has, while the state is still what was written."""
        file = Checkpoint(
            guard=self._guard_state(),
            path=os.fspath(path),
            has_optimizer=has_optimizer,
            baselines=dict(self._baselines),
            in_doubt=self.has_doubt,
            is_in_hold=self.hold.levels is not None,
        )
        needs_extras = self._snapshots.room.snapshots < 2
        self._attempt(partial(self.files.add_saved, file, needs_extras))

    def note_resumed(self, path: FilePath, has_optimizer: bool) -> None:
        """Call once all has been loaded from `path`, the guard's own state too."""
        self._attempt(partial(self.files.find_beside, path))
        self.note_saved(path, has_optimizer)

    def note_loss(self, step: int, loss: float, key: Hashable) -> None:
        self.hold.see(step, self._index_of(key), loss)
        self.files.see(key, loss)

    def begin_hold(self, first_step: int, baselines: Mapping[Hashable, Baseline]) -> bool:
        """After a warning. Returns False if an earlier hold stands."""
        if self.hold.levels is not None:
            return False
        self.hold.begin(self._levels(baselines))
        self._attempt(partial(self.files.note_hold, first_step))
        return True

    def to_store(self) -> SavedHold | None:
        if self.would_save_good:
            return None
        levels = self._levels(self._baselines) if self.hold.levels is None else self.hold.levels
        return SavedHold(dict(levels), self.files.to_store())

    def load(self, guard: GuardState) -> None:
        """Take the hold from a saved state. Call `reset` first."""
        if guard.hold is not None:
            self.hold.begin(guard.hold.levels)
            if guard.hold.file is not None:
                self.files.add_stored(guard.hold.file, guard)

    def reset(self) -> None:
        self.files.clear()
        self.hold.begin(None)
        self.has_doubt = False

    @property
    def _baselines(self) -> Mapping[Hashable, Baseline]:
        return good.baselines if (good := self._snapshots.good) else {}

    def _levels(self, baselines: Mapping[Hashable, Baseline]) -> dict[int, float]:
        return {self._index_of(key): baseline.level for key, baseline in baselines.items()}

    def _index_of(self, key: Hashable) -> int:
        return next((n for n, each in enumerate(self._state.optimizers) if each is key), -1)

    def _attempt(self, work: Callable[[], None]) -> None:
        self._failsafe.attempt(Means.FILES, work, ALONE, routine=True)
