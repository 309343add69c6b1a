"""Measure what a burst in the learning rate has done to a loss, over the steps that follow it."""

import statistics
from dataclasses import dataclass, field

from precision_plugin.rollback.loss_rise import Baseline

_FIRST_STEPS = 5
_LEAST_TESTS = 10
_LEAST_SHARE = 0.025


@dataclass
class Harm:
    """The evidence against one burst, in one loss."""

    baseline: Baseline
    losses: list[float] = field(default_factory=list)
    blamed: list[float] = field(default_factory=list)
    """What the updates since the good state added to each, to first order."""

    def see(self, loss: float, baseline: Baseline) -> None:
        """The baseline changes once the state from just before the burst is trusted."""
        self.losses.append(loss)
        self.baseline = baseline

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def excess(self) -> float:
        """Harm shows at once and stays. A rise that only comes later has some other cause."""
        first, overall = map(statistics.median, (self.losses[:_FIRST_STEPS], self.losses))
        return min(first, overall) - self.baseline.level

    @property
    def share_blamed(self) -> float:
        """The slope is steepest at the end of a climb, so the climb is about half of `blamed`."""
        size = statistics.fmean(map(abs, self.losses))
        return statistics.fmean(self.blamed) / 2 / size if size else 0.0

    @property
    def is_hidden_in_noise(self) -> bool:
        """Whether the gradients show harm. They compare like with like, as two batches do not."""
        has_fallen = self.excess < -self.baseline.margin_of_median(self.steps)
        enough = len(self.blamed) >= _LEAST_TESTS
        return enough and not has_fallen and self.share_blamed > _LEAST_SHARE
