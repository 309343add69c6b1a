"""Notice weights that the user has loaded or reset, and tell that from the upkeep of every step.

An edit is whatever changes a weight between one update and the next. Upkeep, such as clipping,
renormalising or added noise, is an edit too, but it is about as large as the updates that it
corrects, or as the edits just before it.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor

from precision_plugin.rollback.weight_samples import WeightSample, WeightSampler, can_be_sampled

_SAMPLED = 24
"""How many weights are sampled, spread over the model, until another is seen to be edited."""
_LAST_SAMPLED = 4
"""The last weights are always among them, since a head is what is most often reset."""
_HABIT_UPDATES = 10
"""Edits that are at most this many updates apart are a habit."""
_TIMES_UPKEEP = 3
_UPDATES_KEPT, _LATEST_UPDATES = 12, 3
_TIMES_USUAL_UPDATE = 10
_SHARE_OF_WEIGHTS = 0.2
"""A hard batch also makes an unusual update, but one that leaves the weights much as they were."""

_version_of = attrgetter("_version")
T = TypeVar("T")


class WeightEdits:
    """Compares the weights as each update left them with how the next step finds them.

    Values are compared because a write through `.data` bumps no version counter, and because an
    average that is swapped in and out again bumps them all. To keep a step cheap, the rest of a
    large model is watched by its counters alone. All of this is for one rank.
    """

    def __init__(self, weights: Callable[[], list[Tensor]]) -> None:
        self._weights = weights
        self._updating = False
        self.reset()

    def reset(self) -> None:
        """Start again, with whichever weights are being optimized at the next update."""
        self._sampler: WeightSampler | None = None
        self._counted: list[Tensor] = []
        self._versions: list[int] = []
        self._newly_edited: list[Tensor] = []
        """Counted weights that were edited since the last update. They are sampled from then on."""
        self._left: WeightSample | None = None
        """As the last update left them."""
        self._found: WeightSample | None = None
        """As the present step found them."""
        self._before_forward: WeightSample | None = None
        self._origin: WeightSample | None = None
        """From where the updates have moved them: the last edit of a habit, or the last step."""
        self._habit: deque[float] = deque(maxlen=_HABIT_UPDATES)
        """The sizes of its latest edits."""
        self._updates_since_edit = 0
        self._measured: tuple[float, bool] | None = None
        self._trail: deque[WeightSample] = deque(maxlen=_UPDATES_KEPT + 1)
        """As each of the latest updates left them."""

    def note_step_begins(self) -> None:
        """An optimizer that takes a closure has begun by now, and its own moves are no edits."""
        if self._left is None:  # until the first update, lazy weights may have no values
            return
        self._before_forward = self._sample()
        if self._updating:
            return
        self._found, self._measured = self._before_forward, None
        if (versions := list(map(_version_of, self._counted))) != self._versions:
            pairs = zip(self._counted, versions, self._versions, strict=True)
            self._newly_edited += [weight for weight, now, then in pairs if now != then]
            self._versions = versions

    def note_own_writes(self) -> None:
        """Call after a replay, which may have swapped the weights out and back."""
        self._versions = list(map(_version_of, self._counted))

    def run_update(self, step: Callable[[], T]) -> T:
        """Call an optimizer's step. Any other change of the weights is an edit of the user's."""
        before, self._updating = self._updating, True
        try:
            result = step()
        finally:
            self._updating = before
        self.note_update()
        return result

    @property
    def awaits_update(self) -> bool:
        return self._found is not None or self._left is None

    def note_update(self) -> None:
        """Take the weights as they are now for the optimizer's work."""
        if self._found is not None:
            self._follow_habit(size=self._measure()[0])
        if self._sampler is not None and self._newly_edited:
            edited = dict.fromkeys(self._newly_edited)
            self._counted = [each for each in self._counted if each not in edited]
            self._sampler = WeightSampler([*self._sampler.weights, *edited])
        self._left = self._before_forward = self._sample()
        self._trail.append(self._left)
        self._found, self._measured, self._newly_edited = None, None, []
        self.note_own_writes()

    def note_rollback(self) -> None:
        self._trail.clear()
        self.note_update()

    def were_jolted(self) -> bool:
        """Whether one of the latest updates was far larger than those before it.

        A burst of the learning rate shows in this before any loss has been computed with it.
        """
        moves = (now.distances(then) for then, now in pairwise(self._trail))
        norms = [each.norm() for each in moves if each is not None]
        sizes = [size for size in torch.stack(norms).tolist() if size] if norms else []
        if not (usual := sizes[:-_LATEST_UPDATES]):
            return False
        latest = sizes[-_LATEST_UPDATES:]
        is_unusual = max(latest) > _TIMES_USUAL_UPDATE * statistics.median(usual)
        return is_unusual and sum(latest) > _SHARE_OF_WEIGHTS * self._trail[0].norm()

    def is_deliberate(self) -> bool:
        """Whether the step found an edit that is more than upkeep. This waits for nothing."""
        return bool(self._newly_edited) or self._measure()[1]

    def is_deliberate_by_now(self) -> bool:
        """Also look for one that was made since the step began, which waits for the device."""
        if self._left is None:
            return False
        return self.is_deliberate() or self._compare(self._sample(), self._before_forward)[1]

    def _sample(self) -> WeightSample:
        if self._sampler is None:
            weights = list(filter(can_be_sampled, self._weights()))
            # Odd, or it would take every layer's bias and none of its matrices.
            spread = weights[:: math.ceil(len(weights) / _SAMPLED) | 1]
            chosen = dict.fromkeys([*spread, *weights[-_LAST_SAMPLED:]])
            self._sampler = WeightSampler(list(chosen))
            self._counted = [weight for weight in weights if weight not in chosen]
            self.note_own_writes()
        return self._sampler.take()

    def _measure(self) -> tuple[float, bool]:
        self._measured = self._measured or self._compare(self._found, self._left)
        return self._measured

    def _compare(self, now: WeightSample | None, then: WeightSample | None) -> tuple[float, bool]:
        """Return the size of an edit, and whether that is more than upkeep."""
        if now is None or then is None or self._left is None or now.equals(then):
            return 0.0, False
        if (edits := now.distances(then)) is None:
            return math.inf, True
        updates = self._left.distances(self._origin) if self._origin else None
        moved = 0.0 if updates is None else float(updates[edits > 0].norm())
        # The second largest, since one large edit does not make a habit of them.
        usual = sorted([0.0, 0.0, *self._habit])[-2]
        size = float(edits.norm())
        return size, size > _TIMES_UPKEEP * max(moved, usual)

    def _follow_habit(self, size: float) -> None:
        self._updates_since_edit = 1 if size else self._updates_since_edit + 1
        if size:
            self._habit.append(size)
        elif self._updates_since_edit > _HABIT_UPDATES:
            self._habit.clear()
        if size or len(self._habit) < 2:
            self._origin = self._found
