"""Follow the headroom from one audit to the next, and warn before it runs out.

An audit may be one rank's alone, so its figures wait for the end of the step. There the ranks pool
them, and from then on all know the same: they ask for the same next audit, and warn together.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from precision_plugin.auditing.measurement import Measurement, Peak, Underflow
from precision_plugin.auditing.trend import LEAST_GAP, Forecast, Trend
from precision_plugin.base.ranks import Ranks
from precision_plugin.healing.audit_schedule import (
    SECOND_AT,
    THEN_EVERY,
    AuditSchedule,
    usual_audit_after,
)
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.regions import Plan
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.origin import Kind, Origin
from precision_plugin.reporting import headroom_messages
from precision_plugin.reporting.headroom import FP16_LIMIT, Headroom
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.training.counters import Counters

_AFTER_A_RESUME = 25
"""A trend is not saved, and takes a second audit to see."""
_EASING = 4
"""The gaps grow back by this factor, so one quiet batch does not lose the trail."""
_SLACK = 1.25
"""A gap is stretched by up to this much, if that lets the next usual audit serve."""
_ALLOWANCE = 8
_STEPS_TO_EARN_ONE = 500
"""However the peaks jump about, audits that come sooner are limited by these two."""
_CLOSE_BEHIND = 8
_BATCHES_DIFFER = math.log(1.3)
_PAST_FP16 = 4 * FP16_LIMIT
"""A bf16 run should see a module cross fp16's limit soon after it has, and need not see it come."""


class _Series(NamedTuple):
    """A module may have another range in evaluation, which is no part of its trend in training."""

    module: str
    training: bool


@dataclass
class _Seen:
    """What one rank's audits of one step have measured."""

    peaks: dict[_Series, Peak] = field(default_factory=dict)
    underflow: Underflow | None = None

    def add(self, peaks: dict[_Series, Peak], underflow: Underflow | None) -> None:
        for series, peak in peaks.items():
            if series not in self.peaks or peak.size > self.peaks[series].size:
                self.peaks[series] = peak
        if underflow is not None:
            lost, total = self.underflow or (0, 0)
            self.underflow = Underflow(lost + underflow.lost, total + underflow.total)


def _is_sooner(step: int, gap: float) -> bool:
    return step + _SLACK * gap < usual_audit_after(step)


class HeadroomWatch:
    """Takes in each audit's peaks. See [Note: following a trend] for what is made of them."""

    def __init__(
        self, precision: Precision, counters: Counters, ranks: Ranks, log: IncidentLog
    ) -> None:
        self._precision, self._counters, self._ranks, self._log = precision, counters, ranks, log
        self.audited: list[AuditSchedule] = []
        """Those whose figures this rank has yet to share."""
        self._seen, self._seen_at = _Seen(), 0
        self._trends: dict[_Series, Trend] = {}
        self._standing: dict[_Series, Peak] = {}
        """The latest of each, since one audit may see only one of several models."""
        self._standing_under: Plan = {}
        self._underflow: float | None = None
        self._unfit: list[str] = []
        self._warned: set[str] = set()
        self._gap = math.inf
        """The latest that was asked for, or infinity while the usual schedule will do."""
        self._rollbacks = 0
        self._allowance, self._allowance_at = float(_ALLOWANCE), 0
        ranks.news["headroom"] = lambda: bool(self.audited)

    def note(self, schedule: AuditSchedule, measurement: Measurement) -> None:
        """Call with what any audit has seen. It needs no other rank."""
        if self._seen_at != self._counters.step:
            self._seen, self._seen_at = _Seen(), self._counters.step
        if schedule not in self.audited:
            self.audited.append(schedule)
        if measurement.result_is_finite and measurement.dtype in HALF:
            modules = self._precision.tree.modules
            peaks = {
                _Series(name, name not in modules or modules[name].training): peak
                for name, peak in measurement.peaks.items()
            }
            self._seen.add(peaks, measurement.underflow)

    def settle(self) -> None:
        """Call on all ranks as a step is counted, if this one has `audited` or they heard news."""
        ranks, step = self._ranks, self._counters.step
        if ranks.size > 1 and (not ranks.heard_news or ranks.all(not self.audited)):
            return
        schedules, self.audited = self.audited, []
        # Those of a step that was lost may be of weights that are gone.
        own, self._seen = self._seen if self._seen_at == step else _Seen(), _Seen()
        seen = _Seen()
        for each in ranks.gather(own):
            seen.add(each.peaks, each.underflow)
        if seen.peaks:
            self._record(step, seen)
            self._warn_if_heading_for_the_limit(step, seen.peaks)
            self._gap = self._next_gap(step, seen.peaks)
        else:
            self._gap *= _EASING
        if _is_sooner(step, self._gap):
            for schedule in schedules:
                schedule.come_by(step + int(self._gap))

    def _record(self, step: int, seen: _Seen) -> None:
        for series, peak in seen.peaks.items():
            self._trends.setdefault(series, Trend()).add(step, peak.size)
        if (plan := self._precision.regions.plan) != self._standing_under:
            self._standing, self._standing_under = {}, plan
        self._standing = {
            series: peak
            for series, peak in (self._standing | seen.peaks).items()
            if 0 <= step - self._trends[series].points[-1].step < THEN_EVERY
        }
        if seen.underflow is not None and seen.underflow.total:
            self._underflow = seen.underflow.lost / seen.underflow.total
        peaks: dict[str, float] = {}
        for (module, _), peak in sorted(self._standing.items(), key=lambda item: -item[1].size):
            peaks.setdefault(module, peak.size)
        # One quiet batch does not make a module fit.
        was_unfit = set(self._unfit)
        self._unfit = [
            name
            for name, peak in peaks.items()
            if peak > (FP16_LIMIT / 2 if name in was_unfit else FP16_LIMIT)
        ]
        dtype = self._precision.dtype
        self._log.note_headroom(Headroom(step, dtype, peaks, self._underflow, self._unfit))

    def _next_gap(self, step: int, peaks: dict[_Series, Peak]) -> float:
        # A rollback has undone some growth, so the last gap has shown less than there is.
        rollbacks, self._rollbacks = self._rollbacks, self._log.counts["rollback"]
        gap = _EASING * self._gap if rollbacks == self._rollbacks else self._gap / 2
        if step >= SECOND_AT and all(len(each.points) < 2 for each in self._trends.values()):
            gap = _AFTER_A_RESUME
        for series, peak in peaks.items():
            if series.module not in self._warned:
                limit = min(self._limit, _PAST_FP16) if peak.size < FP16_LIMIT else self._limit
                gap = min(gap, self._trends[series].safe_gap(limit))
        earned = max(step - self._allowance_at, 0) / _STEPS_TO_EARN_ONE
        self._allowance, self._allowance_at = min(self._allowance + earned, _ALLOWANCE), step
        gap = max(gap, LEAST_GAP, (1 - self._allowance) * _STEPS_TO_EARN_ONE)
        if gap >= THEN_EVERY:
            return math.inf
        self._allowance -= _is_sooner(step, gap)
        return gap

    @property
    def _limit(self) -> float:
        return torch.finfo(self._precision.dtype).max

    def _warn_if_heading_for_the_limit(self, step: int, peaks: dict[_Series, Peak]) -> None:
        plan = self._precision.regions.plan  # which this very audit may have changed
        peaks = {
            series: peak
            for series, peak in peaks.items()
            if series.module not in self._warned and series.module not in plan
            if peak.size < self._limit
        }
        forecasts = {
            series: forecast
            for series in peaks
            if (forecast := self._trends[series].forecast(self._limit)) is not None
        }
        if not forecasts:
            return
        proven = min(forecasts, key=lambda series: forecasts[series].steps_left)
        first, *others = self._growing_with(proven, forecasts[proven], peaks)
        forecast, peak = forecasts.get(first, forecasts[proven]), peaks[first]
        dtype, behind = self._precision.dtype, [series.module for series in others]
        origin = Origin(
            Kind.OVERFLOW, first.module, peak.op, peak.location, dtype, magnitude=peak.size
        )
        text = headroom_messages.will_overflow(
            origin,
            step,
            forecast,
            self._trends[first].peak_at(forecast.since),
            [name for name in dict.fromkeys(behind) if name != first.module],
            self._precision.tree,
        )
        self._warned.update([first.module, *behind])
        self._gap = math.inf
        self._log.record(step, "warning", text, origin)

    def _growing_with(
        self, proven: _Series, forecast: Forecast, peaks: dict[_Series, Peak]
    ) -> list[_Series]:
        """One cause gets one warning. Return the modules that share it, the first to fail first."""
        # The second leaves out the first gap, in which many modules rise and then stay level.
        whole, later = (
            {series: self._trends[series].rise_since(step) for series in peaks}
            for step in (forecast.since, forecast.since + 1)
        )
        if whole[proven] <= 0:
            return [proven]
        alike = [
            series
            for series, peak in peaks.items()
            if peak.size * _CLOSE_BEHIND > peaks[proven].size and whole[series] >= whole[proven] / 2
            if series == proven or later[series] >= later[proven] / 2 - _BATCHES_DIFFER
        ]
        return sorted(alike, key=lambda s: math.log(self._limit / peaks[s].size) / whole[s])
