"""Where one module's peak is heading, from the few audits that have seen it.

[Note: following a trend]
Two questions are asked of the same points, with opposite caution.

*When to look again* assumes the worst, that the latest rise goes on exponentially, and comes back
well before that would reach the limit. A wrong guess costs one audit.

*Whether to warn* needs proof. The latest points must lie on one curve, from a square root of the
step to an exponential, and rise along it by more than they scatter. That must hold with any
one gap left out, so that a warm-up, a jump to a new level or one loud batch is no trend.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

LEAST_GAP = 10
"""Audits that are fewer steps apart show the batches' differences, and count as one."""

_KEPT = 24
_FLOOR = 2**-4
"""Growth below this says nothing of an overflow: a layer may begin at zero."""
_SURPRISE = math.log(2)
_LOUD_BATCH = math.log(1.6)
"""A batch that is this far above the trend overflows first."""
_WATCHED = 64
"""With less headroom than this, the next audit is placed with more care."""

_NEAR = 12
"""With more headroom than this, growth has time to level off, and gets no warning."""
_URGENT = 4
"""Every curve that fits must reach the limit within as many steps as the trend has lasted. With
less headroom than this, it is enough that the best one does within twice as many."""
_POWERS = (0.0, 0.25, 1 / 3, 0.5, 1.0, 2.0)
"""The peak to one of these powers grows linearly. Zero stands for its logarithm."""
_USUAL_SCATTER, _MOST_SCATTER = 0.15, 0.45
"""Standard deviations of the level. The first is assumed until the points show their own."""
_LEAST_PROOF, _PROOF_PER_ROOM = 0.3, 1.3
"""In standard deviations. The more room is left, the longer a warning can wait for proof."""


class Point(NamedTuple):
    step: int
    level: float
    """The logarithm of the peak."""


class Forecast(NamedTuple):
    """Steady growth that will reach the limit."""

    since: int
    """The step of the first audit that it rests on."""
    steps_left: float


class _Curve(NamedTuple):
    levels: list[float]
    """At the steps of the points."""
    squared_error: float
    steps_left: float


class _Stretch(NamedTuple):
    proof: float
    forecast: Forecast
    at_most: float
    """The steps that are left by the slowest curve that fits about as well."""


class Trend:
    """One module's peak at each of its latest audits."""

    def __init__(self) -> None:
        self.points: list[Point] = []

    def add(self, step: int, peak: float) -> None:
        """Points that are not clearly earlier give way, as they must when a load goes back."""
        earlier = [each for each in self.points if each.step <= step - LEAST_GAP]
        self.points = [*earlier[1 - _KEPT :], Point(step, math.log(max(peak, _FLOOR)))]

    def rise_since(self, step: int) -> float:
        first = next((each for each in self.points if each.step >= step), self.points[-1])
        return self.points[-1].level - first.level

    def peak_at(self, step: int) -> float:
        return math.exp(self.points[-1].level - self.rise_since(step))

    def safe_gap(self, limit: float) -> float:
        """Return for how many steps it can be left alone."""
        *earlier, latest = self.points
        if not earlier or (room := math.log(limit) - latest.level) <= 0:
            return math.inf
        is_near, gap = room <= math.log(_WATCHED), latest.step - earlier[-1].step
        rate = _rate(earlier[-1], latest)
        is_quickening = len(earlier) == 1 or rate > 2 * _rate(*earlier[-2:])
        if is_near:  # where one quiet batch must not hide the rise
            rate = max([rate, *(_rate_if_linear(each, latest) for each in earlier[-3:])])
        if rate <= 0:
            return math.inf
        looks = 2 if not is_quickening else 6 if is_near else 3
        # A rise that began late in the last gap is much quicker than it seems.
        rise = latest.level - max(each.level for each in earlier[-8:])
        is_surprise = len(earlier) > 1 and is_quickening and rise > _SURPRISE
        room = max(room - _LOUD_BATCH, room / 2)
        safe = min(room / rate / looks, gap / 4 if is_surprise else math.inf)
        return max(safe, gap / 3) if len(earlier) == 1 else safe  # a first rise is the steepest

    def forecast(self, limit: float) -> Forecast | None:
        """Return that of the best proven stretch, if the limit is near."""
        points, ceiling = self.points, math.log(limit)
        if not 0 < (room := ceiling - points[-1].level) <= math.log(_NEAR):
            return None
        proven = [
            each
            for start in range(len(points) - 2)
            if (each := _weigh(points, start, ceiling)) is not None
            if each.proof > _LEAST_PROOF + _PROOF_PER_ROOM * room
        ]
        proven.sort(key=lambda each: -each.proof)
        is_urgent = room <= math.log(_URGENT)
        for _, (since, steps_left), at_most in proven if is_urgent else proven[:1]:
            lasted = points[-1].step - since
            if at_most <= lasted or (is_urgent and steps_left <= 2 * lasted):
                return Forecast(since, max(steps_left, 1))
        return None


def _weigh(points: Sequence[Point], start: int, ceiling: float) -> _Stretch | None:
    """Return what the points from `start` on show, if they lie on a rising curve."""
    stretch = points[start:]
    curves = [*filter(None, (_fit(stretch, power, ceiling) for power in _POWERS))]
    if (best := min(curves, key=lambda each: each.squared_error, default=None)) is None:
        return None
    scatter = math.sqrt((_USUAL_SCATTER**2 + best.squared_error) / (len(stretch) - 2))
    if scatter > _MOST_SCATTER:
        return None
    scatter = max(scatter, _scatter(points[: start + 1]))
    # The more stretches there are to choose from, the likelier it is that one rises by chance.
    proof = _steady_rise(stretch, best.levels) / scatter - math.log(1 + start)
    as_good = best.squared_error + (2 * scatter) ** 2
    at_most = max(each.steps_left for each in curves if each.squared_error <= as_good)
    return _Stretch(proof, Forecast(stretch[0].step, best.steps_left), at_most)


def _rate(before: Point, after: Point) -> float:
    return (after.level - before.level) / (after.step - before.step)


def _rate_if_linear(before: Point, after: Point) -> float:
    """Return the relative growth in a step, at the end of a straight line between two peaks."""
    return -math.expm1(before.level - after.level) / (after.step - before.step)


def _fit(points: Sequence[Point], power: float, ceiling: float) -> _Curve | None:
    """Fit a rising curve by least squares, with errors relative to the peak."""
    now, latest = points[-1]

    def straightened(level: float) -> float:
        return math.exp(power * (level - latest)) if power else level

    xs, ys = [each.step - now for each in points], [straightened(each.level) for each in points]
    weights = [y**-2 if power else 1.0 for y in ys]
    x_mean, y_mean = fmean(xs, weights), fmean(ys, weights)
    covariance = fmean([(x - x_mean) * (y - y_mean) for x, y in zip(xs, ys, strict=True)], weights)
    if covariance <= 0:
        return None
    slope = covariance / fmean([(x - x_mean) ** 2 for x in xs], weights)
    line = [y_mean + slope * (x - x_mean) for x in xs]
    if power and line[0] <= 0:
        return None
    levels = [latest + math.log(y) / power for y in line] if power else line
    error = sum((level - each.level) ** 2 for level, each in zip(levels, points, strict=True))
    return _Curve(levels, error, (straightened(ceiling) - line[-1]) / slope)


def _steady_rise(points: Sequence[Point], levels: Sequence[float]) -> float:
    """Return how far the points follow a curve, if any one gap between them is left out.

    Scatter alone gives about one standard deviation.
    """

    def centred(part: Sequence[float]) -> list[float]:
        middle = fmean(part)
        return [level - middle for level in part]

    def rise_without(gap: int) -> float:
        direction = centred(levels[:gap]) + centred(levels[gap:])
        along = sum(each.level * weight for each, weight in zip(points, direction, strict=True))
        return along / length if (length := math.hypot(*direction)) > 1e-6 else 0.0

    return min(map(rise_without, range(1, len(points))))


def _scatter(points: Sequence[Point]) -> float:
    """Estimate the batches' standard deviation from how far each point is from its neighbours."""
    misses = [
        abs(point.level - before.level - _rate(before, after) * (point.step - before.step))
        for before, point, after in zip(points[1:], points[2:], points[3:], strict=False)
    ]
    return 1.2 * median(misses) if len(misses) > 2 else 0.0
