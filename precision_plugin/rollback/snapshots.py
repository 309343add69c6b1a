"""The good states that a run can go back to: when one is taken, and when it is trusted."""

import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.numerics.finite import is_plain
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback import checkpoints, memory
from precision_plugin.rollback.copies import HostCopy, places_of, tensors_by_path
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.loss_rise import Baseline
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_growth import Norms
from precision_plugin.settings import Settings

_KEPT = 2
_STEPS_UNTIL_TRUSTED = 10


class ReferenceBatch(NamedTuple):
    """The batch that a snapshot's weights met next, and its loss."""

    batches: Sequence[MicroBatch]
    loss: float


@dataclass
class Snapshot:
    """The training state before one step, and the guard's own state at that time."""

    copy: HostCopy
    guard: GuardState
    largest_weight: float
    steps_until_trusted: int
    """How many more healthy steps must follow before it is trusted."""
    reference: ReferenceBatch | None = None
    baselines: dict[Hashable, Baseline] = field(default_factory=dict)
    """The level of each loss in those steps."""
    norms: Norms | None = None
    """Those of its weights, once they have been needed."""
    in_doubt: bool = False
    """It was taken at a high loss because a checkpoint was due, and is only for the disk."""
    restored: bool = False
    writing: Future[Any] | None = None

    @property
    def step(self) -> int:
        return self.guard.step


class Snapshots:
    """Two are kept. A new one takes the memory of the older, once the newer is trusted."""

    def __init__(self, state: TrainingState, settings: Settings) -> None:
        self._state, self._settings = state, settings
        self._periods = [settings.snapshot_every] if settings.snapshot_every else []
        self._periods += [settings.checkpoint_every] if settings.checkpoint_dir else []
        self._warn_once = functools.cache(logger.warning)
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
        self.allocate: memory.Allocator = memory.in_memory
        self.off = None if self._periods else "snapshot_every=None turns them off"
        """Why no snapshots are taken."""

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
    def last_step(self) -> int | None:
        """When one was last taken or restored."""
        return None if self._first is None else self._last

    def due(self, step: int) -> bool:
        """At once, then after 1, 2, 4, ... steps, then at each multiple of a period."""
        if self._first is None or not self._periods:
            return bool(self._periods)
        age, last_age = step - self._first, self._last - self._first
        doubled = age.bit_length() > last_age.bit_length()
        early = doubled and age < (self._settings.snapshot_every or 0)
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
            self._first, self.off = guard.step, "ZeroRedundancyOptimizer cannot be copied"
            self._warn_once(
                "Rollback is off: ZeroRedundancyOptimizer would gather its whole state on one rank "
                "for each snapshot.\n  Healing and skips go on. FSDP2 has all three."
            )
        if self.off:
            return None
        self.wait()
        for_disk = bool(self._settings.checkpoint_dir)
        live = checkpoints.contents(state, guard, state.frozen_checksums(), for_disk, generators)
        if self._first is None:
            self._first = guard.step
            if not self._find_room(live):
                return None
        old = self._kept.pop(0) if len(self._kept) == _KEPT else next(iter(self._spare), None)
        self._spare.clear()
        if old is not None and old.writing is not None:
            old.writing.result()
        largest = state.largest_weight()
        can_wait = self._left_until_the_update(live)
        try:
            copy = self._copy(live, old.copy if old else None, can_wait)
        except OSError as error:
            logger.error("step %d: no snapshot could be taken: %s", guard.step, error)
            return None
        self._kept.append(Snapshot(copy, guard, largest, min(gap, _STEPS_UNTIL_TRUSTED)))
        return self._kept[-1]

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
        if step == newest.step:
            newest.reference = reference
        if newest.steps_until_trusted == 1:
            return newest
        newest.steps_until_trusted -= 1
        return None

    def forget_failed(self, step: int) -> None:
        """Ranks may have got different lengths into `take`. Keep the one that they all have."""
        self._kept = [each for each in self._kept if each.step != step][-1:]
        self._first, self._last = self._first if self._kept else None, step

    def discard_newest(self) -> None:
        """Keep its memory for the next. The only one is never discarded."""
        if len(self._kept) > 1:
            self.wait()
            self._spare = [self._kept.pop()]

    def for_rollback(self, step: int, again: bool) -> Snapshot | None:
        """Return the good one, or the one before if going back to it has just failed."""
        if (good := self.good) is None:
            return None
        self.wait()
        if good is self._kept[0] or (again and good.restored):
            self.discard_newest()
        chosen = self._kept[-1]
        chosen.restored, chosen.steps_until_trusted, self._last = True, 0, step
        return chosen

    def _left_until_the_update(self, live: dict[str, Any]) -> list[Tensor]:
        """Return the tensors that may be copied while the forward and the backward run."""
        if self.allocate is not memory.pinned:
            return []
        moments = tensors_by_path({"optimizers": live["optimizers"]}).values()
        updated = [*self._state.optimized(), *moments]
        self._versions = [(tensor, tensor._version) for tensor in updated]
        if not self._kept:
            return []  # with no other to fall back on, this may be needed after the device has died
        return [tensor for tensor in updated if id(tensor) not in self._written_early]

    def _copy(self, live: dict[str, Any], old: HostCopy | None, can_wait: list[Tensor]) -> HostCopy:
        try:
            return HostCopy.take(live, self._state.ranks, self.allocate, old, can_wait)
        except OSError as error:
            if self.allocate is not memory.pinned:
                raise
            logger.warning("Training will wait while each snapshot is copied: %s", error)
            self.allocate = memory.in_memory
            return self._copy(live, old, can_wait)

    def _find_room(self, live: dict[str, Any]) -> bool:
        folder, ranks = self._settings.checkpoint_dir, self._state.ranks
        if self._state.tree.device.type == "cuda":
            memory.release_pinned()
        sizes = self._sizes_held(live)
        lack = memory.shortage(self._bytes_needed(sizes), ranks)
        if ranks.all(self._state.tree.device.type == "cuda"):
            tight = memory.shortage(self._bytes_needed(sizes, memory.pinned_size), ranks)
            self.allocate = memory.in_memory if tight else memory.pinned
        if folder and (lack or not self._settings.snapshot_every):
            self.allocate = memory.on_disk(folder)
        if lack and self._settings.snapshot_every:
            remedy = "Rollback is off. Set checkpoint_dir to keep them on the disk."
            logger.warning(
                "The %s.\n  %s", lack, f"They are kept in {folder}." if folder else remedy
            )
        self.off = None if folder else lack
        return not self.off

    def _sizes_held(self, live: dict[str, Any]) -> dict[str, int]:
        """Return the bytes of each tensor that this rank would hold."""
        tensors, ranks = tensors_by_path(live), self._state.ranks
        return {
            path: piece.nbytes
            for path, place in places_of(tensors, ranks).items()
            if is_plain(piece := local(tensors[path])) and place.is_held_by(ranks.rank)
        }

    def _bytes_needed(self, sizes: dict[str, int], rounded: Callable[[int], int] = int) -> int:
        """For the snapshots, and for setting the weights aside while a snapshot is tried."""
        held = {path: rounded(size) for path, size in sizes.items()}
        to_come = self._state.moments_to_come().items()
        further = sum(held.get(f"model/{name}", 0) * (_KEPT * n + 1) for name, n in to_come)
        return _KEPT * sum(held.values()) + further
