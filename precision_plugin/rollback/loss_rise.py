"""Follow a loss that is above the level it had at the last good state."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

LEVEL_STEPS = 10
"""A level is the median of this many losses."""

_NOISE_SAMPLES = 8
_NOISES = 3
_LEAST_MARGIN = 0.05
_STEPS_TO_END = 3
_LATEST_TESTS = 6


@dataclass(frozen=True)
class Baseline:
    """A loss as it was in the steps around a good state."""

    level: float
    noise: float | None
    """The mean change from one step to the next. None if there were too few steps to tell."""
    learning_rate: float = 0.0

    @classmethod
    def of(cls, losses: Sequence[float], latest: int, learning_rate: float = 0) -> Self:
        """The level is that of the `latest` few."""
        changes = [abs(after - before) for before, after in pairwise(losses)]
        noise = statistics.fmean(changes) if len(losses) >= _NOISE_SAMPLES else None
        return cls(statistics.median(losses[-latest:]), noise, learning_rate)

    @property
    def margin(self) -> float:
        """A loss is raised if it is over `level + max(3 * noise, 0.05 * abs(level))`."""
        return max(_NOISES * (self.noise or 0), _LEAST_MARGIN * abs(self.level))

    def margin_of_median(self, steps: int) -> float:
        """Return the margin for the median of several losses, which is less noisy than one."""
        noise = (self.noise or 0) * math.sqrt(1 / steps + 1 / LEVEL_STEPS)
        return max(_NOISES * noise, _LEAST_MARGIN * abs(self.level))

    def is_raised(self, loss: float) -> bool:
        return loss - self.level > self.margin

    def is_spike(self, loss: float) -> bool:
        """Whether it is two margins up, which is about seven standard deviations."""
        return self.noise is not None and loss - self.level > 2 * self.margin


@dataclass
class LossRise:
    """A stretch of steps with a raised loss. It ends after three in a row that are not raised."""

    baseline: Baseline
    first_step: int
    step: int = 0
    """The latest step, raised or not."""
    loss: float = 0.0
    peak: float = 0.0
    """The greatest excess so far."""
    lasted: int = 0
    """How many steps were raised."""
    overflows: set[int] = field(default_factory=set)
    """The steps at which the model overflowed."""
    tests: list[bool] = field(default_factory=list)
    """Whether each gradient test blamed the updates since the good state."""
    _not_raised: int = 0

    @property
    def excess(self) -> float:
        return self.loss - self.baseline.level

    @property
    def has_ended(self) -> bool:
        return self._not_raised >= _STEPS_TO_END

    @property
    def latest_tests(self) -> list[bool]:
        return self.tests[-_LATEST_TESTS:]

    @property
    def blames_updates(self) -> bool:
        return _mostly(self.tests[-_LATEST_TESTS:])

    @property
    def blamed_at_first(self) -> bool:
        """Later tests may not, as when the harm has left the model with no gradient."""
        return _mostly(self.tests[: _LATEST_TESTS // 2])

    @property
    def always_blamed(self) -> bool:
        """A rise that began with harder data may come to blame the updates, but only later."""
        return _mostly(self.tests)

    @property
    def test_is_due(self) -> bool:
        """A test reads every weight, so one raised step gets none and a long rise gets few."""
        every = 1 if self.lasted <= 10 else 5 if self.lasted <= 50 or self.blames_updates else 50
        return self.lasted > 1 and self.lasted % every == 0

    def jumps_again(self, loss: float) -> bool:
        """Whether `loss` is a new event on top of a long and harmless rise."""
        harmless = self.lasted > 10 and not self.blames_updates
        return harmless and loss - self.baseline.level > 4 * self.peak

    def see(self, step: int, loss: float) -> None:
        self.step = step
        if self.baseline.is_raised(loss):
            self.loss, self.lasted, self._not_raised = loss, self.lasted + 1, 0
            self.peak = max(self.peak, self.excess)
        else:
            self._not_raised += 1


def _mostly(tests: list[bool]) -> bool:
    """Whether two thirds say so. One batch's gradient is noisy."""
    return bool(tests) and 3 * sum(tests) >= 2 * len(tests)
