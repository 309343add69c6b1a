"""Keep the restore points whole when weights or objects join the run after they were taken.

Each point is given a copy of the newcomer as it is now. For a weight that was frozen until now,
that is exactly what it was then.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precision_plugin.base import nested
from precision_plugin.base.model import unwrap
from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics.twins import true_shape
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.files import CheckpointFiles
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.reader import digests_of
from precision_plugin.rollback.restore_point import RestorePoint
from precision_plugin.rollback.snapshots import Snapshots
from precision_plugin.rollback.training_state import TrainingState


class Latecomers:
    """Adds to the `extras` of the snapshots, and of the checkpoints that are ours."""

    def __init__(self, state: TrainingState, snapshots: Snapshots, files: CheckpointFiles) -> None:
        self._state, self._snapshots, self._files = state, snapshots, files
        self.checkpointed: Callable[[], Mapping[str, Any]] = dict
        """Returns the objects that the framework saves, besides the models and the optimizers."""

    def add_objects(self, labels: Collection[str]) -> None:
        """This makes no collective, since one rank alone may have them."""
        if labels and (points := self._points()):
            states = {label: self._state.objects[label].state_dict() for label in labels}
            _extend(points, HostCopy.take({"registered": states}, ALONE, self._snapshots.allocate))

    def add_weights(self, names: Collection[str], guard: GuardState) -> bool:
        """Call on all ranks. Returns False if the snapshots no longer fit."""
        state, snapshots = self._state, self._snapshots
        weights = {name: weight for name, weight in state.weights().items() if name in names}
        self._files.note_new_weights(digests_of(weights))
        if not (weights and snapshots.whole):
            return True
        if not snapshots.still_fit(guard):
            return False
        _extend(self._points(), HostCopy.take({"model": weights}, state.ranks, snapshots.allocate))
        return True

    def find_averages(self) -> None:
        """Take in those of the framework's objects that copy the weights. Some begin empty.

        The rest are schedules, counters and positions in the data, which go on.
        """
        state, offered = self._state, self.checkpointed()
        state.found = {
            label: each
            for label, each in state.found.items()
            if offered.get(label) is each and not _is_among(each, state.registered)
        }
        new = {
            label: each
            for label, each in offered.items()
            if not _is_among(each, state.objects) and self._copies_weights(each)
        }
        state.found |= new
        self.add_objects(new)

    def _copies_weights(self, candidate: Any) -> bool:
        """Whether most of its tensors have the shape of a weight, and one is a matrix."""
        tree = self._state.tree
        is_ours = isinstance(candidate, nn.Module) and unwrap(candidate) in tree.names
        shapes = []
        with suppress(Exception):  # it may have no state until the framework's first save
            if not (is_ours or isinstance(candidate, Optimizer)):
                tensors = nested.tensors(candidate.state_dict())
                shapes = [tuple(t.shape) for t in tensors if t.is_floating_point() and t.ndim]
        known = set(map(true_shape, tree.parameters.values())) if shapes else set()
        matching = [shape for shape in shapes if shape in known]
        return 2 * len(matching) >= len(shapes) and any(len(shape) > 1 for shape in matching)

    def _points(self) -> list[RestorePoint]:
        ours = [each for each in self._files.saved if each.is_ours and each.may_be_loaded]
        return [*self._snapshots.whole, *ours]


def _extend(points: list[RestorePoint], extra: HostCopy) -> None:
    for point in points:
        point.extras.append(extra)


def _is_among(candidate: object, objects: Mapping[str, object]) -> bool:
    return any(each is candidate for each in objects.values())
