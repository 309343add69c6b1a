"""Watch a real pass for faults that stay finite, and put in force what the healer finds.

[Note: auditing a pass]
When a schedule is due, the client calls `begin` before the forward. If that returns a pass, the
client runs the forward and any backward under it, which computes an fp32 shadow of each op
(`auditing/`), and then calls `conclude`. A healthy pass ends there, and the user's code has run
once. Only a suspect leads to replays, and only a confirmed one to a promotion, after which the
client redoes the pass.

A pass that cannot be seen to its end is postponed. One that raises may have been made to by the
watching, which needs memory and shows ops to a dispatch mode, so it is redone unwatched.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from torch import nn

from precision_plugin.auditing.call_stack import is_compiled
from precision_plugin.auditing.findings import AuditVerdict
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.replays import may_come_from_watching
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.auditing.suspects import Harm, find_suspects
from precision_plugin.base import error_kinds
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.healing.audit_schedule import AuditSchedule
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.healing.healer import Healer, Promotion
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Plan
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import Replay
from precision_plugin.reporting import audit_messages, observed_messages
from precision_plugin.reporting.incidents import Action


class Announcer(Protocol):
    """Tells the user and the other ranks what was changed. `ranks` are those that know of it."""

    @property
    def scale(self) -> LossScale: ...

    def share(self) -> None:
        """Make the plan the same on every rank, before they replay together."""

    def announce(self, promotions: Iterable[Promotion], ranks: Ranks) -> None: ...

    def record(self, action: Action, text: str, origin: Origin | None) -> None: ...

    def raise_scale(self, value: float, text: str, origin: Origin) -> None: ...

    def widen_buffer(self, name: str, promotion: Promotion) -> None:
        """Do so later: a redo would put the half one back."""

    def note_plan(self) -> None:
        """Promotions have been taken back."""

    def warn(self, text: str, ranks: Ranks) -> None: ...


class AuditedPass(ShadowPass):
    """The shadow of one real pass."""

    def __init__(self, precision: Precision, schedule: AuditSchedule) -> None:
        super().__init__(precision.tree, precision.dtype)
        self.schedule = schedule


class Conclusion(Enum):
    """What an audit has done to the pass that it watched."""

    NO_SUSPECT = auto()
    REPLAYED = auto()
    """Nothing was changed. The state and the weights' `grad` are as the pass left them."""
    HEALED = auto()
    """The plan or the loss scale has changed, so the pass should be redone."""


class _Change(NamedTuple):
    """What the latest audit did, in case the redo fails for it."""

    schedule: AuditSchedule
    plan_before: Plan


class Auditor:
    """All of a replay's ranks call it together. `backward` says whether the pass has one."""

    def __init__(
        self,
        precision: Precision,
        healer: Healer,
        failsafe: Failsafe,
        announcer: Announcer,
        enabled: bool,
        on_measured: Callable[[AuditSchedule, Measurement], None] | None = None,
    ) -> None:
        """`on_measured` is told of each pass that was seen whole, before any repair."""
        self._on_measured = on_measured
        self._precision, self._healer = precision, healer
        self._failsafe, self._announcer, self._enabled = failsafe, announcer, enabled
        self._latest_change: _Change | None = None
        self._said: set[Hashable] = set()

    @property
    def is_on(self) -> bool:
        return self._enabled and not self._failsafe.has_given_up(Means.AUDIT)

    def begin(
        self,
        schedule: AuditSchedule,
        now: int,
        modules: Iterable[nn.Module],
        replay: Replay,
        backward: bool,
    ) -> AuditedPass | None:
        """Compiled code cannot be shadowed, so it is audited at once, by an eager replay."""
        schedule.note_audit(now, self._precision.regions.plan)
        if not self.is_on:
            return None
        modules = list(modules)
        if _awaits_weights(modules):
            schedule.retry()
            return None
        if not (schedule.runs_compiled_code or is_compiled(modules)):
            return AuditedPass(self._precision, schedule)
        self.examine(schedule, None, replay, backward)
        for batch in replay.batches:
            batch.inputs.restore()
        return None

    def conclude(self, audit: AuditedPass, replay: Replay, backward: bool) -> Conclusion:
        measurement = audit.measurement()
        if not self.needs_replays(audit, measurement, replay.ranks):
            return Conclusion.NO_SUSPECT
        audit.close()
        return self.examine(audit.schedule, measurement, replay, backward)

    def needs_replays(self, audit: AuditedPass, measurement: Measurement, ranks: Ranks) -> bool:
        """The first half of `conclude`, for a client that must get ready for replays."""
        self._take_stock(audit.schedule, measurement, ranks)
        eager, sound = ranks.everywhere(
            [not measurement.ran_compiled_code, not find_suspects(measurement)]
        )
        if not eager:
            audit.schedule.runs_compiled_code = True
        elif sound and (ranks.size > 1 or measurement.failure is None):
            self._failsafe.note_success(Means.AUDIT, ranks)
        return not (eager and sound)

    def examine(
        self, schedule: AuditSchedule, seen: Measurement | None, replay: Replay, backward: bool
    ) -> Conclusion:
        """The second half. If nothing has been `seen`, a replay is watched in the pass's place."""
        self._latest_change, ranks = None, replay.ranks
        seen = None if schedule.runs_compiled_code else seen
        if not ranks.all(all(batch.inputs.can_be_restored for batch in replay.batches)):
            schedule.retry()  # inputs are copied from now on
            return Conclusion.NO_SUSPECT
        if not ranks.all(not self._precision.withheld):
            seen = None  # the pass did not have them, and its suspects may be known already
        search = partial(self._search, schedule, seen, replay, backward)
        with self._precision.trial():
            verdict = self._failsafe.attempt(Means.AUDIT, search, ranks)
        if verdict is None:
            return Conclusion.REPLAYED
        if verdict.unsettled is not None:
            self.note_failure(verdict.unsettled, ranks)
        is_changed = verdict.findings and self._healer.may_promote
        if is_changed and self._precision.is_observing:
            return Conclusion.REPLAYED
        return Conclusion.HEALED if is_changed else Conclusion.REPLAYED

    def postpone(self, audit: AuditedPass) -> None:
        """Give up on a pass that cannot be seen to its end, and try the next."""
        audit.close()
        audit.schedule.retry()

    def may_have_caused(self, error: Exception, replay: Replay, backward: bool) -> bool:
        return may_come_from_watching(error, replay, self._precision.dtype, self._scale(backward))

    def redo_unwatched(self, failed: Outcome, replay: Replay, backward: bool) -> Outcome:
        """Return the outcome that stands for an audited pass which raised."""
        assert failed.error is not None
        if not self.may_have_caused(failed.error, replay, backward):
            return failed
        first_run = FirstRun.of(replay)
        outcome = replay.attempt(self._scale(backward))
        if outcome.error is None:
            self.note_failure(failed.error, replay.ranks)
            return outcome
        if error_kinds.is_out_of_memory(outcome.error):
            raise outcome.error  # stock does not fit either
        first_run.restore()
        return failed if outcome.repeats(failed) else outcome

    def redo(self, replay: Replay, backward: bool) -> Outcome:
        """Run a pass for real after its replays. A promotion that makes it raise is withdrawn."""
        outcome = replay.attempt(self._scale(backward))
        if outcome.error is None or not self.withdraw(outcome.error, replay.ranks):
            return outcome
        return replay.attempt(self._scale(backward))

    def withdraw(self, error: Exception, ranks: Ranks) -> bool:
        """Go back to the plan before the latest audit, if that changed it."""
        regions, change, self._latest_change = self._precision.regions, self._latest_change, None
        if change is None or change.plan_before == regions.plan:
            return False
        schedule, plan = change
        schedule.note_audit(schedule.last or 0, plan)  # or it would be due again at once
        self.note_failure(error, ranks)
        regions.apply(plan)
        self._announcer.note_plan()
        return True

    def note_failure(self, why: Exception | str, ranks: Ranks) -> None:
        self._failsafe.note_failure(Means.AUDIT, why, ranks)

    def _scale(self, backward: bool) -> float | None:
        return self._announcer.scale.value if backward else None

    def _search(
        self, schedule: AuditSchedule, seen: Measurement | None, replay: Replay, backward: bool
    ) -> AuditVerdict:
        if replay.ranks.size > 1:
            self._announcer.share()
        is_dynamic = self._announcer.scale.is_dynamic
        measurement, verdict = self._healer.audit(replay, seen, self._scale(backward), is_dynamic)
        if seen is None:
            self._take_stock(schedule, measurement, replay.ranks)
        if self._healer.may_promote and verdict.findings:
            act = self._withhold if self._precision.is_observing else self._put_in_force
            act(schedule, verdict, replay.ranks)
            return verdict
        for finding in verdict.findings:
            text = audit_messages.not_healed(finding, self._precision.tree)
            self._warn_once(finding.origin.module, text, replay.ranks)
        return verdict

    def _put_in_force(self, schedule: AuditSchedule, verdict: AuditVerdict, ranks: Ranks) -> None:
        regions, announcer = self._precision.regions, self._announcer
        schedule.note_promotions(verdict.plan.keys() - regions.plan.keys())
        self._latest_change = _Change(schedule, regions.plan)
        regions.apply(verdict.plan)
        for finding in verdict.findings:
            for name in finding.modules:
                text = audit_messages.promoted(name, finding, regions.tree)
                announcer.announce([Promotion(text, replace(finding.origin, module=name))], ranks)
            if finding.scale is not None:
                text = audit_messages.scale_raised(finding)
                announcer.raise_scale(finding.scale, text, finding.origin)
            if finding.harm is Harm.BUFFER and finding.victim is not None:
                text = audit_messages.buffer_widened(finding)
                announcer.widen_buffer(finding.victim, Promotion(text, finding.origin))

    def _withhold(self, schedule: AuditSchedule, verdict: AuditVerdict, ranks: Ranks) -> None:
        regions, announcer = self._precision.regions, self._announcer
        if verdict.plan != regions.plan:
            schedule.retry()  # one fault can hide another
        regions.apply(verdict.plan)
        for finding in verdict.findings:
            for name in finding.modules:
                text = audit_messages.would_promote(name, finding, regions.tree)
                announcer.announce([Promotion(text, replace(finding.origin, module=name))], ranks)
            if finding.scale is not None:
                what = observed_messages.would_raise_scale(finding.scale)
                announcer.record("rescale", audit_messages.would_do(what, finding), finding.origin)
            if finding.harm is Harm.BUFFER:
                text = audit_messages.would_do(observed_messages.WIDEN_BUFFER, finding)
                announcer.record("upcast", text, finding.origin)

    def _take_stock(self, schedule: AuditSchedule, measurement: Measurement, ranks: Ranks) -> None:
        """Hand on what was seen, say what was not, and come back if a later pass may show more."""
        if self._on_measured is not None and not measurement.ran_compiled_code:
            self._on_measured(schedule, measurement)
        if measurement.float8_modules:
            text = audit_messages.float8_not_audited(measurement.float8_modules)
            self._warn_once("float8", text, ranks)
        if measurement.failure is not None:
            self.note_failure(measurement.failure, ALONE)
        is_finite = measurement.result_is_finite and measurement.gradients_are_finite
        # A moving average begins equal to the weights, and has nothing to lose until they move.
        is_too_soon = measurement.has_idle_updates and schedule.is_early
        if not ranks.all(is_finite and not is_too_soon):
            schedule.retry()

    def _warn_once(self, topic: Hashable, text: str, ranks: Ranks) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._announcer.warn(text, ranks)


def _awaits_weights(modules: Iterable[nn.Module]) -> bool:
    """A lazy module draws its weights in its first forward, which no replay can repeat."""
    weights = (weight for each in modules for weight in each._parameters.values())
    return any(isinstance(weight, nn.UninitializedParameter) for weight in weights)
