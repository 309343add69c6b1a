"""Which snapshots go to the disk, and how a run goes on from one.

A run that draws its data from the global generators resumes bit for bit. Checkpoints of a run that
was not resumed are never deleted. A `state_dict` that `weights_only=True` would refuse gets an
error in the log, and no checkpoint.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_map

from precision_plugin.base.ranks import ALONE
from precision_plugin.errors import SettingsError
from precision_plugin.replay import generators
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback import checkpoints
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.files import Checkpoint, CheckpointFiles
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.hold import Hold
from precision_plugin.rollback.memory import Allocator
from precision_plugin.rollback.snapshots import Snapshot
from precision_plugin.rollback.store import Store, parts_of
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.settings import Settings

States = dict[str, Any]


class Checkpointer:
    """Owns the folder of checkpoints, and the state of the global generators between steps."""

    def __init__(
        self, state: TrainingState, settings: Settings, files: CheckpointFiles, hold: Hold
    ) -> None:
        self._state, self._every = state, settings.checkpoint_every
        self._files, self._hold = files, hold
        self.store: Store | None = None
        self._folder = settings.checkpoint_dir
        if settings.checkpoint_dir is not None and not settings.observe:
            self.store = Store(settings.checkpoint_dir, state.ranks, settings.keep_checkpoints)
            self.store.check_access()
        self._resumed: tuple[States, States] | None = None
        """The generators as `resume` left them, and as they were when the next step began."""
        self.reset()

    def reset(self) -> None:
        """The step count has changed, and the state that was loaded needs no checkpoint."""
        self._last_step: int | None = None
        """That of the newest checkpoint, or of the first snapshot."""
        self.generators_after_step: States | None = None

    def is_asked_for(self, step: int) -> bool:
        """Whether `step` is a multiple of `checkpoint_every` that has no checkpoint yet."""
        return step % self._every == 0 and self.is_owed(step)

    def is_owed(self, step: int) -> bool:
        """Also true after such a step, if a rollback has discarded its snapshot."""
        last = self._last_step
        return bool(self.store) and last is not None and step // self._every > last // self._every

    def note_step_begins(self, step: int) -> None:
        if self._last_step is None:
            self._last_step = step
            if step == 0 and self.store and (found := self.store.listing()):
                logger.warning(
                    "Starting from step 0. guard.resume() would go on from %s.", found[-1]
                )
        if self._resumed is not None:
            (resumed, at_step), self._resumed = self._resumed, None
            # A generator that has drawn no batch since was used after the step, not before it.
            now = generators.get_states(self._state.tree.devices)
            unused = [key for key in now if _as_lists(now[key]) == _as_lists(resumed.get(key))]
            states = now | {key: at_step[key] for key in unused if key in at_step}
            generators.set_states(self._state.tree.devices, states)

    def note_step_ends(self) -> None:
        if self.store is not None:
            self.generators_after_step = generators.get_states(self._state.tree.devices)

    def write_if_owed(self, snapshot: Snapshot, together: bool = True) -> None:
        """Write in the background. Unless they are `together`, the ranks do not communicate."""
        if self.store is not None and self.is_owed(snapshot.step):
            self._last_step = snapshot.step
            fill = partial(checkpoints.write_part, snapshot.copy)
            if self._hold.was_over_by(snapshot.step):
                self.store.release()
            path, snapshot.writing = self.store.write(snapshot.step, fill, together)
            self.note_restore_point(path, snapshot.guard, snapshot.extras)

    def note_restore_point(self, path: Path, guard: GuardState, extras: list[HostCopy]) -> None:
        self._files.add(
            Checkpoint(guard=guard, path=str(path), is_ours=True, is_proven=True, extras=[*extras])
        )

    def wait(self) -> None:
        """Let every rank finish its write."""
        if self.store is not None:
            self.store.wait()
            self._state.ranks.sync()

    def find_fault(self, path: str) -> str | None:
        assert self.store is not None
        return self.store.find_fault(Path(path))

    def go_back_to(self, path: str) -> None:
        checkpoints.go_back_to(parts_of(Path(path)), self._state)

    def write_last(self, guard: GuardState, allocate: Allocator) -> None:
        """Write the live state at the end of a run. The process group may be gone by now."""
        assert self.store is not None
        self._last_step = guard.step
        live = checkpoints.contents(
            self._state, guard, self._state.checksums, True, self.generators_after_step
        )
        try:
            copy = HostCopy.take(live, ALONE, allocate)
        except OSError as error:
            logger.error("step %d: no checkpoint could be taken: %s", guard.step, error)
        else:
            self.store.write(guard.step, partial(checkpoints.write_part, copy), together=False)

    def write_now(self, snapshot: Snapshot, fallback_dir: str | None = None) -> str:
        """Write and wait. Return a sentence that says where the state is."""
        ranks = self._state.ranks
        store = self.store or Store(Path(tempfile.mkdtemp("", "last-good-", fallback_dir)), ranks)
        path, writing = store.write(snapshot.step, partial(checkpoints.write_part, snapshot.copy))
        self._last_step = max(snapshot.step, self._last_step or 0)
        if (failure := ranks.first(writing.result())) is not None:
            return f"{messages.NOT_SAVED} {failure}"
        return f"The last good state is in {path}, where guard.resume() will find it."

    def resume(self) -> tuple[Path, GuardState] | None:
        """Load the newest whole checkpoint, and warn of any sign that it is another run's."""
        if self._folder is None:
            raise SettingsError("resume() needs the checkpoint_dir setting.")
        store = self.store or Store(self._folder, self._state.ranks)  # an observed run only reads
        if (parts := store.newest_whole()) is None:
            return None
        resumed = checkpoints.resume(parts, self._state)
        signs = [resumed.other_options] if resumed.other_options else []
        if (runs := store.count_runs()) > 1:
            signs.append(f"the folder holds checkpoints of {runs} runs")
        if signs:
            logger.warning("%s", messages.maybe_another_run(parts[0].parent, signs))
        if resumed.generators_at_step is not None:
            now = generators.get_states(self._state.tree.devices)
            self._resumed = now, resumed.generators_at_step
        return parts[0].parent, resumed.guard


def _as_lists(state: Any) -> Any:
    return tree_map(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, state)
