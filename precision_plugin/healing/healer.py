"""Promote modules until a failed run is finite, or test what an audit suspects.

[Note: healing]
A *promotion* has a module run in fp32. To *heal* a run is to find the promotions that it needs, and
to prove them:

    search   replays name the module at fault, and the least that must be promoted (`diagnosis/`)
    redo     the run is made again for real, with those promotions in force
    repeat   if it fails again, since one fault can hide another

A promotion is kept only once a redo has come out finite. What else may be done about a failure,
such as a skip or a rollback, is the client's business. Training, serving and `audit()` are clients.
"""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from precision_plugin.auditing import repairs
from precision_plugin.auditing.findings import AuditVerdict
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.replays import keeping_real_run, rerun
from precision_plugin.auditing.trials import Trials
from precision_plugin.base import error_kinds
from precision_plugin.diagnosis.search import NoRepair, Repair, Why, find_repair, is_the_users_own
from precision_plugin.healing.failsafe import GuardFailure
from precision_plugin.numerics.regions import Regions, Scope
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import Replay
from precision_plugin.reporting import messages, observed_messages


class Promotion(NamedTuple):
    """The message for one promoted module, which is `origin.module`."""

    text: str
    origin: Origin


class Healed(NamedTuple):
    """The redo was finite. Its effects are the run's, and its promotions are in force."""

    outcome: Outcome
    blamed: dict[str, Origin]
    """Each newly promoted module, and the origin that led to it."""


class Unhealed(NamedTuple):
    """No promotion was proven, or healing is off. The plan is as it was."""

    cause: str
    origin: Origin | None = None
    in_fp32_too: bool = False
    """Whether a replay in fp32 failed as well."""
    users_error: Outcome | None = None
    """A run whose exception is the user's own, and is to be raised."""


class Audited(NamedTuple):
    """What an audit saw, and what replays made of its suspects. None of it is in force."""

    measurement: Measurement
    verdict: AuditVerdict


class Backward:
    """How the backward of a run is made. This one has a loss scale of 1, which never moves.

    A subclass may end the healing by raising from any method. The plan is then put back.
    """

    @property
    def scale(self) -> float:
        """That of a redo."""
        return 1.0

    @property
    def lowest_scale(self) -> float:
        """That of a search. Gradients that are not finite at it are a fault."""
        return 1.0

    def try_lower_scales(
        self, redo: Callable[[float], Outcome], has_promoted: bool
    ) -> Outcome | None:
        """Only the gradients have failed. Return a finite redo, or None to have a search made."""
        return None

    def before_first_promotion(self, finding: Repair | NoRepair) -> None:
        """The first search has ended, and nothing has been changed yet."""


class Healer:
    """It raises if a replay cannot be made. All of a replay's ranks call it together."""

    def __init__(
        self, regions: Callable[[], Regions], may_promote: bool = True, is_observing: bool = False
    ) -> None:
        """`regions` returns those of the moment: they are made anew when a model has moved.

        If the client `is_observing`, the runs that it brings were made with no plan in force.
        """
        self._regions, self.may_promote, self._is_observing = regions, may_promote, is_observing

    def heal(
        self, replay: Replay, failed: Outcome, backward: Backward | None = None
    ) -> Healed | Unhealed:
        """With no `backward`, the run is a forward alone."""
        regions, result = self._regions(), None
        plan, lowest = regions.plan, backward.lowest_scale if backward else None
        if failed.error is not None and is_the_users_own(replay, regions, lowest, failed):
            return Unhealed(messages.headline(failed.error), users_error=failed)
        try:
            result = self._promote_until_finite(replay, failed, backward)
            return result
        finally:
            if not isinstance(result, Healed):
                regions.apply(plan)

    def describe(self, healed: Healed, replay: Replay, ending: str) -> list[Promotion]:
        """`ending` follows "It now runs in fp32"."""
        scopes, missed, tree = self._regions().plan, replay.isolation.missed, replay.tree
        note = messages.not_put_back(missed) if missed else ""

        def text(name: str, origin: Origin) -> str:
            if not self._is_observing:
                return messages.promoted(name, origin, ending, tree, scopes[name])
            rules = [] if scopes[name] is Scope.FORCED else [name]
            cause = messages.describe_for(name, origin)
            return observed_messages.would_promote(name, cause, "a replay is finite", rules, tree)

        return [
            Promotion(text(name, origin) + note, replace(origin, module=name))
            for name, origin in healed.blamed.items()
        ]

    def audit(
        self,
        replay: Replay,
        seen: Measurement | None,
        scale: float | None = None,
        may_raise_scale: bool = False,
    ) -> Audited:
        """Test the suspects of a pass, and leave the model and its gradients as the pass did.

        Args:
            seen: What a shadow measured. If there was none, the first replay is the audit.
            scale: That of the backward, or None for a forward alone.
        """
        regions, ranks, again = self._regions(), replay.ranks, partial(rerun, replay)
        with keeping_real_run(replay, with_gradients=scale is not None):
            if seen is None:
                trial = Trials(again, regions, ranks, budget=None).run(regions.plan, scale, ())
                is_finite = trial.is_finite and trial.error is None
                seen = replace(trial.measurement, result_is_finite=is_finite)
            highest = repairs.HIGHEST_SCALE if may_raise_scale else None
            return Audited(seen, repairs.search(seen, again, regions, ranks, max_scale=highest))

    def _promote_until_finite(
        self, replay: Replay, failed: Outcome, backward: Backward | None
    ) -> Healed | Unhealed:
        regions, outcome = self._regions(), failed
        blamed: dict[str, Origin] = {}
        if self._is_observing and regions.plan:  # what is known already may be enough
            outcome = replay.attempt(backward.scale if backward else None, same_draws=True)
        while not outcome.ok:
            if backward is not None and outcome.forward_ok:
                again = partial(redo, replay, blamed=blamed)
                if (at_lower_scale := backward.try_lower_scales(again, bool(blamed))) is not None:
                    return Healed(at_lower_scale, blamed)
            finding = self._search(replay, outcome, backward)
            if backward is not None and not blamed:
                backward.before_first_promotion(finding)
            if isinstance(finding, NoRepair):
                return _unhealed(finding, replay, failed, outcome)
            if not self.may_promote:
                name, origin = next(iter(finding.blamed.items()))
                return Unhealed(
                    messages.not_healed(finding, replay.tree), replace(origin, module=name)
                )
            blamed |= finding.blamed
            if outcome.error is not None:
                traceback.clear_frames(outcome.error.__traceback__)  # they hold its activations
            regions.apply(finding.plan)
            outcome = redo(replay, backward.scale if backward else None, blamed)
        return Healed(outcome, blamed)

    def _search(
        self, replay: Replay, outcome: Outcome, backward: Backward | None
    ) -> Repair | NoRepair:
        # A fault of the forward is searched without the backward, which is quicker and smaller.
        may_be_backwards = outcome.forward_ok or outcome.error is not None
        scale = backward.lowest_scale if backward is not None and may_be_backwards else None
        finding = find_repair(replay, self._regions(), scale, outcome)
        if isinstance(finding, NoRepair) and finding.error is not None:
            _fail(finding)
        return finding


def redo(replay: Replay, scale: float | None, blamed: Mapping[str, Origin]) -> Outcome:
    """Make the run again for real. `blamed` has the modules that were promoted since."""
    outcome = replay.attempt(scale, same_draws=bool(blamed))
    if outcome.error is not None and error_kinds.is_out_of_memory(outcome.error):
        _fail(NoRepair(Why.OUT_OF_MEMORY, next(iter(blamed.values()), None), outcome.error))
    return outcome


def _unhealed(finding: NoRepair, replay: Replay, first: Outcome, last: Outcome) -> Unhealed:
    """An exception is the user's, unless it was only torch refusing a NaN that we can name."""
    origin = finding.origin
    is_raised = last.error is not None and not (origin is not None and origin.refused_by_torch)
    if is_raised and last.error is not None and first.error is None:
        raise last.error  # stock would not have met it
    in_fp32_too = finding.why in (Why.FAILS_IN_FP32, Why.FAILS_AROUND_HALF_ONLY)
    cause = messages.no_repair(finding, replay.isolation.missed)
    return Unhealed(cause, origin, in_fp32_too, last if is_raised else None)


def _fail(finding: NoRepair) -> NoReturn:
    raise GuardFailure(messages.no_repair(finding)) from finding.error
