"""When to audit a run, and what to do about the findings.

An audit comes just before the forward that it rehearses. That forward then runs once, as it would
have, and already with any promotion.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.rehearsal import Rehearsal
from precision_plugin.diagnosis.silent import Finding, find_silent_faults
from precision_plugin.isolation.undo import Undo, chain_undo
from precision_plugin.model import ROOT
from precision_plugin.numerics.regions import Plan, Scope
from precision_plugin.ranks import ALONE, Ranks
from precision_plugin.recovery.manager import RollbackManager
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.runtime.precision import Precision
from precision_plugin.runtime.promotions import Promotion, PromotionLog
from precision_plugin.runtime.run_state import RunState
from precision_plugin.settings import Settings

_SECOND_AT = 100
_THEN_EVERY = 1000


class _Appointment(NamedTuple):
    step: int = 0
    promoted: frozenset[str] = frozenset()
    """If a rollback drops any of these, the fault is back, and the audit is due at once."""


class Auditor:
    """Keeps the schedule of audits, and promotes what they find."""

    def __init__(
        self,
        settings: Settings,
        run: RunState,
        precision: Precision,
        promotions: PromotionLog,
        rollback: RollbackManager,
        ranks: Ranks,
        capture: Callable[[Iterable[nn.Module] | None], Undo],
    ) -> None:
        self.settings, self.run, self.precision = settings, run, precision
        self.promotions, self.rollback, self.ranks, self.capture = (
            promotions,
            rollback,
            ranks,
            capture,
        )
        self._next: dict[Hashable, _Appointment] = {}
        self._said: set[Hashable] = set()
        self._busy = False

    def before_step(
        self, forward: Callable[[], Any], values: Mapping[str, Any], *undos: Undo
    ) -> bool:
        """If it is time, audit a loss function, on all ranks. Returns whether it was run."""
        if not self.is_due() or _awaits_weights(self.precision.tree.names):
            return False
        self.promotions.share()
        rewind = chain_undo(self.capture(None), *undos)
        self._audit(None, Rehearsal(self.precision.regions, forward, values, rewind, self.ranks))
        return True

    def before_call(
        self, module: nn.Module, forward: Callable[[], Any], values: Mapping[str, Any]
    ) -> None:
        """If it is time, audit a model call. Ranks do so together only if the call communicates."""
        unit = module, module.training
        if not self.is_due(unit) or torch.is_inference_mode_enabled():
            return
        if _awaits_weights(self.precision.tree.subtree(module)):
            return
        ranks = (
            self.ranks if self.precision.tree.wrappers_in(module).forward_may_communicate else ALONE
        )

        def under_plan() -> Any:
            with self.precision.autocast():
                return forward()

        if ranks is not ALONE:
            self.promotions.share()
        rewind = self.capture(self.precision.tree.subtree(module))
        self._audit(
            unit, Rehearsal(self.precision.regions, under_plan, values, rewind, ranks, self.ranks)
        )

    def is_due(self, unit: Hashable = None) -> bool:
        """`unit` is a kind of model call, or None for the loss function."""
        run, appointment = self.run, self._next.get(unit, _Appointment())
        if not self.settings.audit or self._busy:
            return False
        if (
            run.step < appointment.step
            and appointment.promoted <= self.precision.regions.plan.keys()
        ):
            return False
        all_fp32 = (
            ROOT in self.precision.regions.excluded
            or self.precision.regions.plan.get(ROOT) is Scope.TREE
        )
        # Weights that are blowing up are inexact too, and promotions would only hide that.
        return not all_fp32 and self.rollback.loss_is_normal(run.step)

    def _audit(self, unit: Hashable, rehearsal: Rehearsal) -> None:
        run, before = self.run, self.precision.regions.plan
        self._busy = True
        try:
            finished = self._examine(rehearsal)
        finally:
            self._busy = False
        later = _SECOND_AT if run.step < _SECOND_AT else (run.step // _THEN_EVERY + 1) * _THEN_EVERY
        earlier = self._next.get(unit, _Appointment()).promoted
        promoted = frozenset(
            n for n in self.precision.regions.plan if n in earlier or n not in before
        )
        self._next[unit] = _Appointment(later if finished else run.step + 1, promoted)

    def _examine(self, rehearsal: Rehearsal) -> bool:
        """Return False if this batch will not do, and the next step's should be tried."""
        half = rehearsal.take(self.precision.regions.plan)
        alone = rehearsal.ranks.size < self.ranks.size
        if half.error is not None and not error_kinds.may_be_precision(half.error):
            return self._excuse(half.error, alone)
        if not rehearsal.ranks.all(half.is_sound):
            return False  # the fault is not silent, so triage will deal with it
        exact = rehearsal.reference()
        if exact.error is not None:
            return self._excuse(exact.error, alone)
        plan, findings = find_silent_faults(rehearsal, half, exact.recording)
        if findings:
            self._act(plan, findings, alone)
        return True

    def _act(self, plan: Plan, findings: list[Finding], alone: bool) -> None:
        if not self.settings.heal:
            for finding in findings:
                self._say_once(finding.origin.module, messages.inexact_not_healed(finding), alone)
            return
        self.precision.regions.apply(plan)
        for finding in findings:
            for name in finding.modules:
                text = messages.inexact_promoted(name, finding)
                promotion = Promotion(text, replace(finding.origin, module=name))
                self.promotions.announce([promotion], alone)

    def _excuse(self, error: Exception, alone: bool) -> bool:
        self._say_once(Exception, messages.not_audited(error), alone)
        return True

    def _say_once(self, topic: Hashable, text: str, own: bool) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("step %d: %s", self.run.step, text, extra={"own": True} if own else {})


def _awaits_weights(modules: Iterable[nn.Module]) -> bool:
    """A lazy module must draw its weights in the real forward."""
    return any(nn.parameter.is_lazy(p) for each in modules for p in each.parameters(recurse=False))
