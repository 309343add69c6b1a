"""Audit the passes of a run, and act on the findings.

A driver calls `begin` before a forward. If that returns a pass, it runs the forward and the
backward under it, and then calls `conclude`. Only a suspect leads to replays.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import torch
from torch import nn

from precision_plugin.auditing import cures
from precision_plugin.auditing.call_stack import is_compiled
from precision_plugin.auditing.findings import AuditVerdict
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.replays import keeping_real_run, may_come_from_watching, rerun
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.auditing.suspects import Harm, find_suspects
from precision_plugin.auditing.trials import Trials
from precision_plugin.base import error_kinds
from precision_plugin.base.model import ROOT
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.numerics.regions import Plan, Scope, promoted_in
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.replay import Outcome, Replay
from precision_plugin.reporting import audit_messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.settings import Settings
from precision_plugin.training.audit_schedule import AuditSchedule
from precision_plugin.training.promotions import Promotion, PromotionLog
from precision_plugin.training.run_state import RunState


class AuditedPass(ShadowPass):
    """The shadow of one real pass of a unit: the loss function, or one kind of model call."""

    def __init__(self, precision: Precision, unit: Hashable) -> None:
        super().__init__(precision.tree, precision.dtype)
        self.unit = unit


class Conclusion(Enum):
    """What an audit has done to the pass that it watched."""

    NO_SUSPECT = auto()
    REPLAYED = auto()
    """Nothing was changed. The state and the weights' `grad` are as the pass left them."""
    CURED = auto()
    """The plan or the loss scale has changed, so the pass should be redone."""


class Auditor:
    """Knows which passes to audit, tests their suspects, and puts the cures in force."""

    def __init__(
        self,
        settings: Settings,
        run: RunState,
        precision: Precision,
        promotions: PromotionLog,
        rollback: RollbackManager,
        ranks: Ranks,
        log: IncidentLog,
        failsafe: Failsafe,
    ) -> None:
        self._settings, self._run, self._precision = settings, run, precision
        self._promotions, self._rollback, self._ranks, self._log = promotions, rollback, ranks, log
        self._failsafe = failsafe
        self._schedule = AuditSchedule()
        self._compiled: set[Hashable] = set()
        """Units that were seen to run compiled code."""
        self._cured: tuple[Hashable, Plan] | None = None
        """The unit that the latest audit cured, and the plan before that."""
        self._said: set[Hashable] = set()

    def is_due(self, unit: Hashable = None) -> bool:
        """`unit` is a kind of model call, or None for the loss function."""
        run, regions = self._run, self._precision.regions
        if not self._settings.audit or self._failsafe.has_given_up(Means.AUDIT):
            return False
        if not self._schedule.is_due(unit, run.step, run.scale.value, regions.plan):
            return False
        all_fp32 = ROOT in regions.excluded or regions.plan.get(ROOT) in (Scope.TREE, Scope.FORCED)
        if all_fp32 or regions.dtype == torch.float32 or torch.is_inference_mode_enabled():
            return False
        # Weights that are blowing up are inexact too, and promotions would only hide that.
        return self._rollback.loss_is_normal(run.step)

    def begin(
        self, unit: Hashable, modules: Iterable[nn.Module], replay: Replay, backward: bool
    ) -> AuditedPass | None:
        """Call if `is_due`. Compiled code cannot be shadowed, so it is audited now, by a replay."""
        modules = list(modules)
        if _awaits_weights(modules):
            return None
        self._schedule.note_audit(unit, self._run.step, self._precision.regions.plan)
        if unit not in self._compiled and not is_compiled(modules):
            return AuditedPass(self._precision, unit)
        self._examine(unit, None, replay, backward)
        for batch in replay.batches:
            batch.inputs.restore()
        return None

    def conclude(self, audit: AuditedPass, replay: Replay, backward: bool) -> Conclusion:
        """All of `replay.ranks` call this together. `backward` says whether one was watched."""
        measurement = audit.measurement()
        if not self.needs_replays(audit, measurement, replay.ranks):
            return Conclusion.NO_SUSPECT
        audit.close()
        return self.settle(audit, measurement, replay, backward)

    def needs_replays(self, audit: AuditedPass, measurement: Measurement, ranks: Ranks) -> bool:
        """The first half of `conclude`, for a driver that must get ready for replays."""
        self._report_gaps(audit.unit, measurement, ranks)
        eager, sound = ranks.everywhere(
            [not measurement.ran_compiled_code, not find_suspects(measurement)]
        )
        if not eager:
            self._compiled.add(audit.unit)
        elif sound and (ranks.size > 1 or measurement.failure is None):
            self._failsafe.note_success(Means.AUDIT, ranks)
        return not (eager and sound)

    def settle(
        self, audit: AuditedPass, measurement: Measurement, replay: Replay, backward: bool
    ) -> Conclusion:
        """The second half of `conclude`."""
        seen = None if audit.unit in self._compiled else measurement
        return self._examine(audit.unit, seen, replay, backward)

    def postpone(self, audit: AuditedPass) -> None:
        """Give up on a pass that cannot be seen to its end, and try the next step's."""
        audit.close()
        self._schedule.retry(audit.unit, self._run.step)

    def may_have_caused(self, error: Exception, replay: Replay, backward: bool) -> bool:
        scale = self._run.scale.value if backward else None
        return may_come_from_watching(error, replay, self._precision.dtype, scale)

    def redo_unwatched(self, failed: Outcome, replay: Replay, backward: bool) -> Outcome:
        """Return the outcome that stands for an audited pass which raised."""
        assert failed.error is not None
        if not self.may_have_caused(failed.error, replay, backward):
            return failed
        keep = FirstRun(replay, ())
        outcome = replay.attempt(self._run.scale.value if backward else None)
        if outcome.error is None:
            self.note_failure(failed.error, replay.ranks)
            return outcome
        if error_kinds.is_out_of_memory(outcome.error):
            raise outcome.error  # stock does not fit either
        keep.restore()
        return failed if outcome.repeats(failed) else outcome

    def redo_cured(self, replay: Replay, backward: bool) -> Outcome:
        """Run a pass for real after its replays. If a cure makes it raise, the cure is undone."""
        outcome = replay.attempt(self._run.scale.value if backward else None)
        if outcome.error is None or not self.withdraw_cure(outcome.error, replay.ranks):
            return outcome
        return replay.attempt(self._run.scale.value if backward else None)

    def withdraw_cure(self, error: Exception, ranks: Ranks) -> bool:
        """Go back to the plan before the latest audit, if that changed it."""
        regions, cured, self._cured = self._precision.regions, self._cured, None
        if cured is None or cured[1] == regions.plan:
            return False
        unit, before = cured
        self._schedule.note_audit(unit, self._run.step, before)  # or it would be due again at once
        self.note_failure(error, ranks)
        regions.apply(before)
        self._log.note_promoted(self._run.step, promoted_in(before))
        return True

    def note_failure(self, why: Exception | str, ranks: Ranks) -> None:
        self._failsafe.note_failure(Means.AUDIT, why, ranks)

    def _examine(
        self, unit: Hashable, seen: Measurement | None, replay: Replay, backward: bool
    ) -> Conclusion:
        self._cured = None
        search = partial(self._search, unit, seen, replay, backward)
        found = self._failsafe.attempt(Means.AUDIT, search, replay.ranks)
        if found is not None and (unsettled := found[1]) is not None:
            self.note_failure(unsettled, replay.ranks)
        return Conclusion.REPLAYED if found is None else found[0]

    def _search(
        self, unit: Hashable, seen: Measurement | None, replay: Replay, backward: bool
    ) -> tuple[Conclusion, str | None]:
        """Search by replay. If nothing has been `seen`, the first replay is the audit.

        Also return why some suspect could not be tested, if one could not.
        """
        ranks, regions, scale = replay.ranks, self._precision.regions, self._run.scale
        if not ranks.all(all(batch.inputs.can_be_restored for batch in replay.batches)):
            self._schedule.retry(unit, self._run.step)  # inputs are copied from now on
            return Conclusion.NO_SUSPECT, None
        if ranks.size > 1:
            self._promotions.share()
        with keeping_real_run(replay, backward):
            if seen is None:
                trials = Trials(partial(rerun, replay), regions, ranks, budget=None)
                trial = trials.run(regions.plan, scale.value if backward else None, ())
                finite = trial.is_finite and trial.error is None
                seen = replace(trial.measurement, result_is_finite=finite)
                self._report_gaps(unit, seen, ranks)
            highest = None if scale.growth_interval is None else cures.HIGHEST_SCALE
            verdict = cures.search(seen, partial(rerun, replay), regions, ranks, max_scale=highest)
        alone = ranks.size < self._ranks.size
        if not self._settings.heal:
            for finding in verdict.findings:
                self._say_once(
                    finding.origin.module, audit_messages.not_healed(finding, regions.tree), alone
                )
        elif verdict.findings:
            self._schedule.note_promotions(unit, verdict.plan.keys() - regions.plan.keys())
            self._cured = unit, regions.plan
            self._act(verdict, alone)
            return Conclusion.CURED, verdict.unsettled
        return Conclusion.REPLAYED, verdict.unsettled

    def _act(self, verdict: AuditVerdict, alone: bool) -> None:
        self._precision.regions.apply(verdict.plan)
        for finding in verdict.findings:
            for name in finding.modules:
                text = audit_messages.promoted(name, finding, self._precision.tree)
                promotion = Promotion(text, replace(finding.origin, module=name))
                self._promotions.announce([promotion], alone)
            if finding.scale is not None:
                self._run.set_scale(finding.scale)
                text = audit_messages.scale_raised(finding)
                self._log.record(self._run.step, "rescale", text, finding.origin)
            if finding.harm is Harm.BUFFER and finding.victim is not None:
                widened = Promotion(audit_messages.buffer_widened(finding), finding.origin)
                self._promotions.widen_buffer(finding.victim, widened)

    def _report_gaps(self, unit: Hashable, measurement: Measurement, ranks: Ranks) -> None:
        """Say what could not be seen, and come back if the pass was not finite."""
        alone = ranks.size < self._ranks.size
        if measurement.float8_modules:
            text = audit_messages.float8_not_audited(measurement.float8_modules)
            self._say_once("float8", text, alone)
        if measurement.failure is not None:
            self.note_failure(measurement.failure, ALONE)
        if not ranks.all(measurement.result_is_finite and measurement.gradients_are_finite):
            self._schedule.retry(unit, self._run.step)

    def _say_once(self, topic: Hashable, text: str, own: bool) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("step %d: %s", self._run.step, text, extra={"own": True} if own else {})


def _awaits_weights(modules: Iterable[nn.Module]) -> bool:
    """A lazy module draws its weights in its first forward, which no replay can repeat."""
    return any(nn.parameter.is_lazy(p) for each in modules for p in each.parameters(recurse=False))
