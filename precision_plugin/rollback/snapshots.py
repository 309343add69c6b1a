"""The good states that are kept in memory: when one is taken, and when it is trusted.

Frozen weights are left out, unless they are seen to change, as a teacher's do. On CUDA the copy
goes to pinned memory during the next forward and backward. Training waits for it if pinned memory
does not fit, and for weights that a forward has been seen to edit. An edit through `.data` is not
seen, so a snapshot may hold such a weight from before or after it.

A snapshot keeps the batches that it met first on their device. A replay calls the user's code on
the user's objects, so they cannot be moved.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin.numerics.gradients import GradientShard
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback import checkpoints, memory
from precision_plugin.rollback.copies import HostCopy, tensors_by_path
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.room import NO_ROOM, TURNED_OFF, Room, find_room
from precision_plugin.rollback.sketch import Sketch
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_growth import Norms, weight_norms
from precision_plugin.settings import Settings

_KEPT = 2
_STEPS_UNTIL_TRUSTED = 10
_SKETCH_EVERY = 100


class ReferenceBatch(NamedTuple):
    """The batch that a snapshot's weights met next, and its loss."""

    batches: Sequence[MicroBatch]
    loss: float


@dataclass(kw_only=True, eq=False)
class Snapshot(RestorePoint):
    """A restore point in memory or, if it is not `whole`, only a sketch of one."""

    copy: HostCopy
    largest_weight: float
    steps_until_trusted: int
    """How many more healthy steps must follow before it is trusted."""
    reference: ReferenceBatch | None = None
    """None if its weights cannot be tried on a batch."""
    norms: Norms | None = None
    """Those of its weights, once they have been needed."""
    sketch: Sketch | None = None
    """Present where two do not fit, since it may then have to give up its memory."""
    writing: Future[Any] | None = None

    @property
    def is_whole(self) -> bool:
        return self.sketch is None or self.copy is not self.sketch.copy

    def moved_along(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, GradientShard]
    ) -> float:
        """Return the part of `dot(gradients, weights - its own)` that `copy` cannot give."""
        if self.sketch is None or self.is_whole:
            return 0.0
        return self.sketch.moved_along(weights, gradients)


class Snapshots:
    """Two are kept. A new one takes the memory of the older, once the newer is trusted.

    With room for one it takes that of the newer, and with room for none both are sketches.
    """

    def __init__(self, state: TrainingState, settings: Settings) -> None:
        self._state, self._settings = state, settings
        self._periods = [settings.snapshot_every] if settings.snapshot_every else []
        self._periods += [settings.checkpoint_every] if settings.checkpoint_dir else []
        self._early_until = settings.snapshot_every or 0
        self._is_turned_off = not self._periods
        self._has_said_off = False
        self.clear()

    def clear(self) -> None:
        """Start again, since the state has changed in a way that the snapshots do not cover."""
        self._kept: list[Snapshot] = []
        self._spare: list[Snapshot] = []
        self._versions: list[tuple[Tensor, int]] = []
        """Of the tensors that are on their way from the GPU."""
        self._written_early: dict[int, Tensor] = {}
        """By id, those that were seen to change before the update, and so are copied at once."""
        self._first: int | None = None
        self._last = 0
        self.room = NO_ROOM if self._is_turned_off else Room()
        self.off = None if self._periods else TURNED_OFF
        """Why not even sketches are taken."""

    def sketch_if_turned_off(self) -> None:
        """A framework's checkpoints can still be gone back to, so the loss must be judged."""
        if not self._periods:
            self._periods, self._early_until = [_SKETCH_EVERY], _SKETCH_EVERY
            self.clear()

    @property
    def allocate(self) -> memory.Allocator:
        return self.room.allocate

    @property
    def most_steps_lost(self) -> int:
        """In a rollback to one of these, unless a high loss has put the next one off."""
        return min(self._periods, default=0) + _STEPS_UNTIL_TRUSTED

    @property
    def good(self) -> Snapshot | None:
        """The newest that is trusted. The first is, for want of a better."""
        trusted = [each for each in self._kept if not each.steps_until_trusted]
        return trusted[-1] if trusted else next(iter(self._kept), None)

    @property
    def on_trial(self) -> Snapshot | None:
        """The newest, if it is not trusted yet."""
        return self._kept[-1] if self._kept and self._kept[-1].steps_until_trusted else None

    @property
    def whole(self) -> list[Snapshot]:
        """Those that can be gone back to, oldest first."""
        return [each for each in self._kept if each.is_whole]

    @property
    def last_step(self) -> int | None:
        """When one was last taken or restored."""
        return None if self._first is None else self._last

    def due(self, step: int) -> bool:
        """At once, then after 1, 2, 4, ... steps, then at each multiple of a period."""
        if self._first is None or not self._periods:
            return bool(self._periods)
        age, last_age = step - self._first, self._last - self._first
        early = age.bit_length() > last_age.bit_length() and age < self._early_until
        passed = any(step // period > self._last // period for period in self._periods)
        return (early or passed) and self.on_trial is None

    def take(self, guard: GuardState, generators: dict[str, Any] | None) -> Snapshot | None:
        """Copy the state, which the caller has checked. `generators` are from the last step's end.

        It takes the place of one that is still on trial.
        """
        state, self._last = self._state, guard.step
        if self.on_trial is not None:
            self.discard_newest()
        gap = guard.step - self._kept[-1].step if self._kept else 1
        if self._first is None and not self.off and state.has_sharded_optimizer:
            self._turn_off_for_sharded_optimizer(guard.step)
        if self.off:
            return None
        self.wait()
        live = self._contents(guard, generators) if self.room.snapshots else {}
        if self._first is None:
            self._first = guard.step
            self.room = find_room(state, live, self._settings, 0) if live else NO_ROOM
        old, largest = self._give_up_memory(), state.largest_weight()
        sketch = Sketch.take(state) if self.room.snapshots < _KEPT else None
        try:
            copy = sketch.copy if sketch and not self.room.snapshots else self._copy(live, old)
        except OSError as error:
            logger.error("step %d: no snapshot could be taken: %s", guard.step, error)
            return None
        snapshot = Snapshot(
            guard=guard,
            copy=copy,
            largest_weight=largest,
            steps_until_trusted=min(gap, _STEPS_UNTIL_TRUSTED),
            norms=weight_norms(state, state.weights()) if sketch else None,
            sketch=sketch,
        )
        self._kept.append(snapshot)
        return snapshot

    def still_fit(self, guard: GuardState) -> bool:
        """Whether there is the same room for them, now that more weights are trained."""
        used = sum(t.nbytes for each in self._kept + self._spare for t in each.copy.rooms.values())
        in_memory = 0 if self.room.folder else used
        room = find_room(self._state, self._contents(guard, None), self._settings, in_memory)
        return (room.snapshots, room.folder) == (self.room.snapshots, self.room.folder)

    def wait(self) -> None:
        """Let the newest arrive from the GPU. Call before using it, or changing the weights."""
        if self._kept:
            self._kept[-1].copy.transfer.wait()
        if self._versions:
            self._written_early |= {
                id(t): t for t, version in self._versions if t._version != version
            }
            self._versions = []

    def note_healthy(self, step: int, reference: ReferenceBatch | None) -> Snapshot | None:
        """Count a healthy step. Returns the newest at the end of its trial, for a verdict."""
        if (newest := self.on_trial) is None:
            return None
        self.wait()
        if step == newest.step and self.room.can_set_aside:
            newest.reference = reference
        if newest.steps_until_trusted == 1:
            return newest
        newest.steps_until_trusted -= 1
        return None

    def forget_failed(self, step: int) -> None:
        """Ranks may have got different lengths into `take`. Keep the one that they all have."""
        self._kept = [each for each in self._kept if each.step != step][-1:]
        if self.room.snapshots == 1:  # and only some of them may have given up its memory
            self._give_up_memory()
        self._first, self._last = self._first if self._kept else None, step

    def discard_newest(self) -> None:
        """Keep its memory for the next. The only one is never discarded."""
        if len(self._kept) > 1:
            self.wait()
            self._spare = [self._kept.pop()]

    def for_rollback(self, again: bool) -> Snapshot | None:
        """Return the good one, or the one before if going back to it has just failed."""
        self.wait()
        best = self.for_rescue()
        has_failed = again and best is not None and best.restored_at is not None
        return self.whole[0] if has_failed else best

    def for_rescue(self) -> Snapshot | None:
        """Return the best that is whole. This does not wait for the device, which may have died."""
        trusted = [each for each in self.whole if not each.steps_until_trusted]
        return trusted[-1] if trusted else next(iter(self.whole), None)

    def note_restored(self, snapshot: Snapshot, step: int) -> None:
        if snapshot is not self._kept[-1]:
            self.discard_newest()
        snapshot.baselines = snapshot.baselines or self._kept[0].baselines
        snapshot.steps_until_trusted, self._last = 0, step

    def _contents(self, guard: GuardState, generators: dict[str, Any] | None) -> dict[str, Any]:
        state, for_disk = self._state, bool(self._settings.checkpoint_dir)
        return checkpoints.contents(state, guard, state.frozen_checksums(), for_disk, generators)

    def _turn_off_for_sharded_optimizer(self, step: int) -> None:
        self._first, self.off = step, "ZeroRedundancyOptimizer cannot be copied"
        if not self._has_said_off:
            logger.warning(
                "Rollback is off: ZeroRedundancyOptimizer would gather its whole state on one rank "
                "for each snapshot.\n  Healing and skips go on. FSDP2 has all three."
            )
        self._has_said_off = True

    def _give_up_memory(self) -> HostCopy | None:
        """Make way for a new one, and return the copy whose memory it may have."""
        given_up = [*self._kept[: 1 - _KEPT], *self._spare]
        self._kept, self._spare = self._kept[1 - _KEPT :], []
        given_up += self._kept if self.room.snapshots == 1 else []
        if (old := next((each for each in given_up if each.is_whole), None)) is None:
            return None
        if old.writing is not None:
            old.writing.result()
        copy = old.copy
        if old.sketch is not None:
            old.copy, old.reference, old.extras = old.sketch.copy, None, []
        return copy

    def _left_until_the_update(self, live: dict[str, Any]) -> list[Tensor]:
        """Return the tensors that may be copied while the forward and the backward run."""
        if self.allocate is not memory.pinned:
            return []
        moments = tensors_by_path({"optimizers": live["optimizers"]}).values()
        updated = [*self._state.optimized(), *moments]
        self._versions = [(tensor, tensor._version) for tensor in updated]
        if not self.whole:
            return []  # with no other to fall back on, this may be needed after the device has died
        return [tensor for tensor in updated if id(tensor) not in self._written_early]

    def _copy(self, live: dict[str, Any], old: HostCopy | None) -> HostCopy:
        can_wait = self._left_until_the_update(live)
        try:
            return HostCopy.take(live, self._state.ranks, self.allocate, old, can_wait)
        except OSError as error:
            if self.allocate is not memory.pinned:
                raise
            logger.warning("Training will wait while each snapshot is copied: %s", error)
            self.room = self.room._replace(allocate=memory.in_memory)
            return self._copy(live, old)
