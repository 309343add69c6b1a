"""What is made of one module's peaks over time."""

import math
import random

import pytest

from precision_plugin.auditing.trend import LEAST_GAP, Trend
from precision_plugin.healing.audit_schedule import usual_audit_after

LIMIT = 65504


def follow(peak_at, steps, noise=0.0, seed=0):
    """Audit as a run would. Return the step of the first forecast, and the step that it names."""
    trend, step, draws = Trend(), 0, random.Random(seed)
    while step < steps:
        trend.add(step, peak_at(step) * draws.lognormvariate(0, noise))
        if (forecast := trend.forecast(LIMIT)) is not None:
            return step, step + forecast.steps_left
        step = int(min(usual_audit_after(step), step + max(trend.safe_gap(LIMIT), LEAST_GAP)))
    return None


@pytest.mark.parametrize("steps", [300, 3000, 30_000])
@pytest.mark.parametrize("first", [1, 1000])
@pytest.mark.parametrize("power", [None, 0.5, 1, 2, 4])
def test_steady_growth_is_foretold(steps, first, power):
    def peak_at(step):
        if power is None:
            return first * (LIMIT / first) ** (step / steps)
        return first + (LIMIT - first) * (step / steps) ** power

    warned, foretold = follow(peak_at, steps, noise=0.02)
    assert warned < 0.92 * steps
    assert 0.4 < (foretold - warned) / (steps - warned) < 2


@pytest.mark.parametrize("start", [1200, 1500, 1900])
def test_growth_that_starts_late_is_foretold(start):
    warned, _ = follow(lambda step: LIMIT ** max(0, (step - start) / (3000 - start)), 3000)
    assert start < warned < 2950


HARMLESS = {
    "level": lambda step: 20_000,
    "warm-up": lambda step: 1 + 10_000 * min(step / 80, 1),
    "levels off": lambda step: 1 + 15_000 * (1 - math.exp(-step / 500)),
    "jump": lambda step: 100 if step < 4500 else 15_000,
    "small jump": lambda step: 5000 if step < 4500 else 15_000,
    "one loud batch": lambda step: 50_000 if step == 5000 else 5000,
    "far away": lambda step: 1 + step / 10,
    "from zero": lambda step: min(step, 50),
}


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_will_not_reach_the_limit_is_not(name, noise):
    assert follow(HARMLESS[name], 20_000, noise) is None


def test_a_load_that_goes_back_forgets_what_came_after():
    trend = Trend()
    for step, peak in [(0, 1), (100, 50), (200, 5000), (100, 40)]:
        trend.add(step, peak)
    assert [each.step for each in trend.points] == [0, 100]
    assert trend.peak_at(100) == pytest.approx(40)


@pytest.mark.parametrize("limit", [LIMIT, 3.39e38])
def test_any_peaks_give_a_sound_answer(limit):
    draws = random.Random(0)
    for _ in range(100):
        trend, step = Trend(), 0
        for _ in range(8):
            step += draws.choice([-50, 0, 1, 10, 1000, 10**7])
            trend.add(step, draws.choice([1e-30, 1, limit / 3, limit / draws.uniform(0.9, 9)]))
            forecast = trend.forecast(limit)
            assert trend.safe_gap(limit) > 0
            assert forecast is None or 1 <= forecast.steps_left < math.inf
