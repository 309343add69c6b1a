"""Choose a restore point, and put it back. See [Note: restore points]."""

import os
from collections.abc import Callable
from dataclasses import replace

from precision_plugin.base import error_kinds
from precision_plugin.base.parallel import is_a
from precision_plugin.errors import RecoveryError
from precision_plugin.reporting import restore_messages as messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.checkpointer import Checkpointer
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.files import Checkpoint, CheckpointFiles
from precision_plugin.rollback.reader import digests_of, stamps_of
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.snapshots import Snapshot, Snapshots
from precision_plugin.rollback.training_state import TrainingState

_MOST_STEPS_LOST = 1000
_MOST_OF_THE_RUN_LOST = 0.1


def is_too_far(point: RestorePoint, step: int) -> bool:
    """Whether so much would be lost that the data and the schedule should go back too."""
    lost = step - max(point.step, point.restored_at or 0)
    is_file = isinstance(point, Checkpoint)
    return is_file and lost > max(_MOST_STEPS_LOST, _MOST_OF_THE_RUN_LOST * step)


class Restorer:
    """A snapshot comes first, and then the checkpoints, newest first. All ranks call together."""

    def __init__(
        self,
        state: TrainingState,
        snapshots: Snapshots,
        files: CheckpointFiles,
        checkpointer: Checkpointer,
    ) -> None:
        self._state, self._snapshots = state, snapshots
        self._files, self._checkpointer = files, checkpointer
        self.is_half_done = False
        """Whether a rollback was cut short, and has left a mix of two states."""
        self.has_failed = False
        """Whether the latest rollback found nowhere to go."""

    def has_good_point(self) -> bool:
        return bool(self._snapshots.whole) or any(not x.in_doubt for x in self._checkpoints())

    def restore(self, step: int, drop: DroppedStep, again: bool) -> RestorePoint:
        """Return the point that the state is now back at. `again` says that this is a relapse."""
        faults = []
        for point in self._candidates(step, drop, again):
            if (fault := self._load(point)) is None:
                for extra in point.extras:
                    self._state.put_back(extra)
                self.is_half_done = self.has_failed = False
                self._files.on_trial.clear()  # the losses to come say nothing of them
                return point
            assert isinstance(point, Checkpoint)
            logger.warning("%s", messages.passed_over(point.path, fault))
            point.may_be_loaded, point.in_doubt = False, True
            faults.append(f"{point.path}: {fault}")
        self.has_failed = True
        why = self._snapshots.off or self._snapshots.room.lack or "none had been taken yet"
        has_files = self._files.reader is not None
        text = messages.nowhere_to_go(why, has_files, faults, self.is_half_done)
        raise RecoveryError(f"step {step}: {drop.cause} {text}")

    def left_out_of(self, point: RestorePoint) -> list[str]:
        """Return the labels of the objects that going back to `point` has left as they were."""
        if not isinstance(point, Checkpoint) or point.is_ours or not (reader := self._files.reader):
            return []
        copied = {label for extra in point.extras for label in extra.value.get("registered", ())}
        objects = self._state.objects.items()
        return [label for label, each in objects if not (label in copied or reader.covers(each))]

    def _candidates(self, step: int, drop: DroppedStep, again: bool) -> list[RestorePoint]:
        snapshot = self._snapshots.for_rollback(again)
        if snapshot is not None and (snapshot.is_proven or not again):
            return [snapshot]
        # One from before a warning comes first, if that would not end the run.
        files = sorted(self._checkpoints(), key=lambda x: x.is_in_hold or is_too_far(x, step))
        points: list[RestorePoint] = [snapshot] if snapshot else []
        points += [x for x in files if not (x.in_doubt or (snapshot and x.step >= snapshot.step))]
        if again and len(points) > 1:
            first, second = points[:2]
            has_failed = first.restored_at is not None and not first.is_proven
            if self._state.ranks.broadcast_object(has_failed and not is_too_far(second, step)):
                first.in_doubt = True
                points = [*points[1:], first]
        # Doubtful weights are better than NaN, but not known to be better than other finite ones.
        return points + [x for x in files if x.in_doubt and not (drop.may_be_meant or x in points)]

    def _checkpoints(self) -> list[Checkpoint]:
        """Return rank 0's, newest first. Each rank uses its own record of one, if it has any."""
        ranks, files = self._state.ranks, self._files
        self._checkpointer.wait()
        found = [each for each in reversed(files.saved) if ranks.rank == 0 and self._counts(each)]
        found.sort(key=lambda each: -each.step)
        if ranks.size == 1:
            return found
        theirs = ranks.broadcast_object([replace(x, extras=[], baselines={}) for x in found])
        own = {(each.path, each.step): each for each in files.saved}
        for each in theirs:
            mine = own.setdefault((each.path, each.step), each)
            mine.guard, mine.restored_at = each.guard, each.restored_at
            mine.in_doubt, mine.is_in_hold = each.in_doubt, each.is_in_hold
        return [own[each.path, each.step] for each in theirs]

    def _counts(self, file: Checkpoint) -> bool:
        reader = self._files.reader
        exists = os.path.exists if file.is_ours or reader is None else reader.exists
        return file.may_be_loaded and file.has_optimizer and exists(file.path)

    def _load(self, point: RestorePoint) -> str | None:
        """Return what is wrong with it, the same on all ranks."""
        state, reader = self._state, self._files.reader
        if isinstance(point, Snapshot):
            self.is_half_done = True
            state.restore(point.copy)
            return None
        assert isinstance(point, Checkpoint)
        if (fault := state.ranks.first(self._find_fault(point))) is not None:
            return fault
        self.is_half_done = True
        state.discard_gradients()
        if point.is_ours:
            return self._try(lambda: self._checkpointer.go_back_to(point.path))
        assert reader is not None
        with state.loaded_by_a_framework():
            fault = self._try(lambda: reader.load(point.path))
        return fault or state.ranks.first(self._find_difference(point))

    def _find_fault(self, file: Checkpoint) -> str | None:
        """Look at it without touching the model."""
        if file.is_ours:
            return self._checkpointer.find_fault(file.path)
        if not file.stamps or self._state.ranks.rank > 0 or self._files.reader is None:
            return None
        now = stamps_of(self._files.reader, file.path)
        changed = [name for name, stamp in file.stamps.items() if now.get(name) != stamp]
        return messages.changed_since(changed[0]) if changed else None

    def _find_difference(self, file: Checkpoint) -> str | None:
        now = digests_of(self._state.kept_exactly())
        changed = [name for name, digest in file.digests.items() if now.get(name) != digest]
        return messages.not_as_saved(changed[0]) if changed else None

    def _try(self, load: Callable[[], None]) -> str | None:
        fault = None
        try:
            load()
        except BaseException as error:
            # torch.distributed.checkpoint's error, which every rank gets, is no Exception.
            is_failure = isinstance(error, Exception) or is_a(error, "CheckpointException")
            if not is_failure or error_kinds.is_fatal(error):
                raise
            fault = messages.cannot_be_loaded(error)
        return self._state.ranks.first(fault)
