"""The checkpoints that this run wrote or resumed from, and which of them may be deleted.

[Note: keeping files]
There is one rule: the newest good checkpoint is not deleted or overwritten in favour of one that is
not good. One is good unless it was saved in doubt, or during a `Hold`. So a healthy run keeps the
files that stock keeps, and any other run at most one more. What the framework wanted to delete
goes as soon as the rule lets it. A checkpoint that is not good names the good one in the guard's
state, so the rule outlives a restart.

A save may be made by one rank alone, or from a signal handler. So nothing here makes a collective,
and it is rank 0's list that counts.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from precision_plugin.base import nested
from precision_plugin.base.ranks import ALONE
from precision_plugin.reporting import restore_messages as messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback import memory
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.guard_state import GuardState, KeptFile
from precision_plugin.rollback.reader import Digests, Reader, Stamps, digests_of, stamps_of
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.training_state import TrainingState

_REMEMBERED = 16
_LOSSES_OF_TRIAL = 5
_DIGESTS_STORED = 8
_WITH_EXTRAS = 2
_ALWAYS_FITS = 2**24


@dataclass(kw_only=True, eq=False)
class Checkpoint(RestorePoint):
    """A restore point on the disk, or in remote storage."""

    path: str
    is_ours: bool = False
    """Whether it is in `checkpoint_dir`, and not the framework's."""
    has_optimizer: bool = True
    may_be_loaded: bool = True
    """False once the user has accepted other weights, or it has been found bad."""
    is_in_hold: bool = False
    stamps: Stamps = field(default_factory=dict)
    digests: Digests = field(default_factory=dict)
    """Of this rank's weights and moments. A load must give the same."""
    raised: list[bool] = field(default_factory=list)
    """For each of the first losses after it, whether that was above its baseline."""

    @property
    def is_good(self) -> bool:
        return not (self.in_doubt or self.is_in_hold)

    def is_within(self, path: str) -> bool:
        return f"{self.path}/".startswith(f"{path}/")


class CheckpointFiles:
    """Is told of each save, and stands between the framework and what it would delete."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self.reader: Reader | None = None
        self.clear()

    def clear(self) -> None:
        """Other weights have been loaded. What was being kept stays on the disk."""
        self.saved: list[Checkpoint] = []
        """Oldest first."""
        self.on_trial: list[Checkpoint] = []
        self._unwanted: dict[str, Callable[[], object]] = {}

    # What is saved.

    def add_saved(self, file: Checkpoint, with_extras: bool) -> None:
        """Take in one that the framework has just written or loaded, from the live state."""
        assert self.reader is not None
        file.path = normalised(file.path)
        self._unwanted = {p: d for p, d in self._unwanted.items() if not file.is_within(p)}
        self.saved = [each for each in self.saved if each.path != file.path]
        if not file.is_good:
            self._forget_deleted()
        if file.has_optimizer:
            file.digests = digests_of(self._state.kept_exactly())
            file.stamps = stamps_of(self.reader, file.path) if self._state.ranks.rank == 0 else {}
            file.extras = self._copy_what_it_lacks(self.reader) if with_extras else []
        self.on_trial.append(file)
        self.add(file)

    def add(self, file: Checkpoint) -> None:
        self.saved.append(file)
        good = self.newest_good()
        self.saved = [x for x in self.saved if x is good or x in self.saved[-_REMEMBERED:]]
        for each in self.saved[:-_WITH_EXTRAS]:
            if each.extras and each is not good:  # one of ours is not whole without them
                each.extras, each.may_be_loaded = [], each.may_be_loaded and not each.is_ours
        self._delete_unwanted()

    def note_new_weights(self, digests: Digests) -> None:
        """They were frozen until now, so every file must have them as they are."""
        for each in self.saved:
            each.digests = digests | each.digests if each.digests else {}

    def stop_loading(self) -> None:
        """No rollback may go back past here."""
        for each in self.saved:
            each.may_be_loaded, each.extras = False, []

    # Whether it is good.

    def see(self, key: Hashable, loss: float) -> None:
        """The losses that follow a checkpoint show what its weights are worth."""
        for each in self.on_trial:
            each.raised.append(key in each.baselines and each.baselines[key].is_raised(loss))
            each.is_proven = sum(each.raised) < len(each.raised) / 2
        self.end_trials([each for each in self.on_trial if len(each.raised) >= _LOSSES_OF_TRIAL])

    def end_trials(self, files: list[Checkpoint]) -> None:
        for each in files:
            each.in_doubt = each.in_doubt and not each.is_proven
        self.on_trial = [each for each in self.on_trial if each not in files]
        self._delete_unwanted()

    def note_hold(self, first_step: int) -> None:
        """If none is left from before the trouble, the oldest will have to do."""
        self._forget_deleted()
        good = [each for each in self.saved if each.is_good and not each.is_ours]
        for each in self.saved:
            each.is_in_hold |= each.step >= first_step and each not in good[:1]

    def newest_good(self) -> Checkpoint | None:
        """Among the framework's. One that can be resumed from comes before one of weights alone."""
        good = [each for each in reversed(self.saved) if each.is_good and not each.is_ours]
        return max(good, key=lambda each: each.has_optimizer, default=None)

    # What is kept.

    @property
    def kept(self) -> Checkpoint | None:
        """The newest good one, if a later one is not good."""
        if (good := self.newest_good()) is None:
            return None
        later = self.saved[self.saved.index(good) + 1 :]
        return good if any(not (each.is_good or each.is_ours) for each in later) else None

    def remove(self, path: str | os.PathLike[str], delete: Callable[[], object]) -> None:
        """The framework wants a file or a folder gone. Call `delete` now, or when that is safe."""
        path, kept = normalised(path), self.kept
        if kept is None or not kept.is_within(path):
            self._unwanted.pop(path, None)
            self.saved = [each for each in self.saved if not each.is_within(path)]
            delete()
            return
        if path not in self._unwanted:
            logger.warning("%s", messages.kept(path))
        self._unwanted[path] = delete

    def make_way(self, path: str | os.PathLike[str]) -> None:
        """One that is not good is about to be written to `path`. Rank 0 moves a good one aside."""
        good, reader = self.newest_good(), self.reader
        if reader is None or good is None or good.path != normalised(path):
            return
        path, good.path = good.path, _aside(good.path, good.step)
        if self._state.ranks.rank == 0 and reader.exists(path):
            reader.set_aside(path, good.path)
            self._unwanted[good.path] = partial(reader.remove, good.path)
            logger.warning("%s", messages.set_aside(path, good.path))

    def _forget_deleted(self) -> None:
        """Nobody tells us of what the user deletes, or a rotation that spared nothing."""
        if (reader := self.reader) is not None and self._state.ranks.rank == 0:
            self.saved = [each for each in self.saved if each.is_ours or reader.exists(each.path)]

    def _delete_unwanted(self) -> None:
        for path, delete in list(self._unwanted.items()):
            with suppress(OSError):  # the user may have done it
                self.remove(path, delete)

    # Across a restart.

    def to_store(self) -> KeptFile | None:
        if (good := self.newest_good()) is None:
            return None
        digests = islice(good.digests.items(), _DIGESTS_STORED if good.may_be_loaded else 0)
        return KeptFile(good.path, good.step, dict(digests))

    def add_stored(self, file: KeptFile, guard: GuardState) -> None:
        """Take in the good checkpoint that a saved state names. Its digests are rank 0's."""
        found = Checkpoint(guard=replace(guard, step=file.step), path=file.path, is_proven=True)
        found.may_be_loaded = bool(file.digests)
        found.digests = dict(file.digests) if self._state.ranks.rank == 0 else {}
        self.add(found)

    def find_beside(self, resumed: str | os.PathLike[str]) -> None:
        """That checkpoint may since have been set aside, or moved along with the one `resumed`."""
        assert self.reader is not None
        resumed = normalised(resumed)
        for each in self.saved:
            beside = os.path.join(os.path.dirname(resumed), os.path.basename(each.path))
            if beside == resumed and self.reader.exists(_aside(resumed, each.step)):
                each.path = _aside(resumed, each.step)
            elif beside != resumed and self.reader.exists(beside):
                each.path = beside

    def _copy_what_it_lacks(self, reader: Reader) -> list[HostCopy]:
        objects = self._state.objects.items()
        states = {label: each.state_dict() for label, each in objects if not reader.covers(each)}
        size = sum(tensor.nbytes for tensor in nested.tensors(states))
        if not states or (size > _ALWAYS_FITS and memory.shortage(size, ALONE)):
            return []
        return [HostCopy.take({"registered": states}, ALONE, memory.in_memory)]


def normalised(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else os.path.abspath(text)


def _aside(path: str, step: int) -> str:
    return os.path.join(os.path.dirname(path), f"good-{step}-{os.path.basename(path)}")
