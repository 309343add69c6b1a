"""The time from a warning until the loss is back where it was. No checkpoint of that time is good.

`files.py` has the rule that keeps the last good one.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

_STEPS = 10


class Hold:
    """Each loss goes by the index of its optimizer, or by -1, so that this can be stored."""

    def __init__(self) -> None:
        self.levels: dict[int, float] | None = None
        """What the losses have yet to come back to. None when nothing is held."""
        self.ended_at: int | None = None
        self._recent: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_STEPS))

    def begin(self, levels: Mapping[int, float] | None) -> None:
        """Take the place of any earlier hold."""
        self.levels, self.ended_at = None if levels is None else dict(levels), None
        self._recent.clear()

    def see(self, step: int, index: int, loss: float) -> None:
        recent = self._recent[index]
        recent.append(loss)
        if self.levels is None or len(recent) < _STEPS:
            return
        if statistics.median(recent) <= self.levels.get(index, loss):
            self.levels.pop(index, None)
        if not self.levels:
            self.levels, self.ended_at = None, step

    def was_over_by(self, step: int) -> bool:
        return self.ended_at is not None and self.ended_at <= step
