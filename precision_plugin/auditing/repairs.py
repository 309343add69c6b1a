"""Find by replay the smallest change that repairs each suspect.

A promotion is tried on the suspect's own ops, and then with the modules that ran just before it,
since what it magnifies may be their rounding. If no few modules remove the error, it is let go.
If that rounding is all one cast's, the cast is named, and its module alone is preferred.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from precision_plugin.auditing.findings import AuditVerdict, Finding, origin_of
from precision_plugin.auditing.measurement import Cast, Measurement
from precision_plugin.auditing.suspects import (
    Harm,
    Suspect,
    find_suspects,
    nearby_casts,
    nearby_modules,
    only_cancels,
)
from precision_plugin.auditing.trials import Rerun, TrialRun, Trials
from precision_plugin.base.model import ROOT, parent_of
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.diagnosis.search import keeping_out_of_half
from precision_plugin.numerics.regions import Regions, Scope, promoted_in
from precision_plugin.replay.origin import Kind, Origin

HIGHEST_SCALE = 2.0**24
_LEAST_GAIN = 3
"""A repair divides the error by at least this."""
_WINDOWS = (1, 4, 24)
_LARGEST_PROMOTION = 8
_LAYERS_FOR_GRADIENT = 2
_MAX_ACQUITTALS = 4
_SCALE_MARGIN = 8
"""A raised loss scale leaves the largest gradient this far below the limit of fp16."""


def search(
    first: Measurement,
    rerun: Rerun,
    regions: Regions,
    ranks: Ranks = ALONE,
    *,
    max_scale: float | None = None,
    budget: int | None = None,
) -> AuditVerdict:
    """Test the suspects of a pass that ran under the plan in force. With none, nothing is replayed.

    All of `ranks` must call this together.

    Args:
        max_scale: How far the loss scale may be raised. With None it is left alone.
        budget: As for `ShadowPass`.
    """
    if ranks.all(not find_suspects(first)) or not ranks.all(first.result_is_finite):
        return AuditVerdict(regions.plan)
    trials = Trials(rerun, regions, ranks, budget)
    verdict = _RepairSearch(trials, first, max_scale).run()
    verdict.replays = trials.count
    return verdict


class _Case(NamedTuple):
    """A suspect, with what the other ranks need to know of it."""

    suspect: Suspect
    nearby: list[str]
    casts: list[Cast]
    origin: Origin
    rank: int


@dataclass(frozen=True)
class _Repair:
    """A replay with one change, and the suspect's error in it."""

    trial: TrialRun
    error: float
    scale: float | None = None
    cast: Cast | None = None
    """The one that did the harm, if any."""


class _RepairSearch:
    """Takes one suspect after another, each under the repairs of those before it."""

    def __init__(self, trials: Trials, first: Measurement, max_scale: float | None) -> None:
        self.trials, self.regions, self.ranks = trials, trials.regions, trials.ranks
        self.max_scale = max_scale
        scales = self.ranks.gather(first.scale)
        self.scale = None if None in scales else scales[0]
        harms = {suspect.harm for suspect in find_suspects(first)}
        self.doubts_gradients = not self.ranks.all(Harm.GRADIENT not in harms)
        self.state = AuditVerdict(self.regions.plan)
        self.acquitted: set[tuple[str, bool]] = set()
        self.outside_autocast: set[str] = set()
        self.half_only: set[str] = set()
        self.cut_short: str | None = None
        """What ended a trial, if it was not a module that refused fp32."""
        self.layers = set(map(parent_of, self.regions.tree.parameters))
        """The modules that have weights of their own."""

    def run(self) -> AuditVerdict:
        # A fault that a plain replay does not show would seem to be healed by anything.
        current = self.trials.run(self.state.plan, None, ())
        self.outside_autocast, confirmed = current.outside_autocast, self.state
        with_backward = False
        while current.error is None and len(self.acquitted) < _MAX_ACQUITTALS:
            case = self.ranks.first(self.next_case(current.measurement))
            if case is None:
                # A repair of the forward changes the backward, so that is measured anew.
                in_doubt = self.scale is not None and (self.doubts_gradients or self.state.findings)
                if with_backward or not (in_doubt and current.is_finite):
                    break
                current = self.trials.run(self.state.plan, self.scale, self.state.buffers)
                with_backward = True
            elif (repair := self.repair(case, current)) is None:
                self.acquitted.add(_identity(case.suspect))
            else:
                self.adopt(case, repair)
                current, with_backward = repair.trial, case.suspect.harm is Harm.GRADIENT
                # A repair can bring to light an overflow further on, which the model was hiding.
                confirmed = self.state if current.is_finite else confirmed
        return replace(confirmed, unsettled=current.error or self.cut_short)

    def next_case(self, measurement: Measurement) -> _Case | None:
        # A result that is not finite has a cause among the suspects, if a repair has exposed it.
        healed = {each.victim for each in self.state.findings if each.harm is Harm.BUFFER}
        for suspect in find_suspects(replace(measurement, result_is_finite=True)):
            again = suspect.harm is Harm.BUFFER and suspect.victim in healed
            module = self.regions.tree.modules.get(suspect.module)
            is_zero = suspect.harm is Harm.GRADIENT and only_cancels(measurement, suspect, module)
            if _identity(suspect) not in self.acquitted and not (again or is_zero):
                origin = origin_of(suspect, measurement, self.regions.tree)
                nearby = nearby_modules(measurement, suspect)
                casts = nearby_casts(measurement, suspect) if origin.kind is Kind.INEXACT else []
                return _Case(suspect, nearby, casts, origin, self.ranks.rank)
        return None

    def adopt(self, case: _Case, repair: _Repair) -> None:
        suspect, state = case.suspect, self.state
        added = [name for name in promoted_in(repair.trial.plan) if name not in state.plan]
        finding = Finding(
            suspect.harm,
            case.origin,
            suspect.error,
            repair.error,
            added,
            repair.scale,
            suspect.victim,
        )
        if (cast := repair.cast) is not None:
            at_cast = replace(case.origin, module=cast.module, location=cast.location)
            finding = replace(finding, origin=at_cast, shown_by=suspect.module)
        self.scale = repair.scale or self.scale
        self.state = AuditVerdict(
            repair.trial.plan,
            repair.scale or state.scale,
            self.buffers_for(suspect),
            [*state.findings, finding],
        )

    def repair(self, case: _Case, current: TrialRun) -> _Repair | None:
        if case.suspect.harm is Harm.BUFFER:
            repair = self.attempt(case, [])
            return repair if repair.error < case.suspect.error / _LEAST_GAIN else None
        if case.suspect.harm is not Harm.GRADIENT:
            return self.narrowed_to_a_cast(case, self.promote(case, math.inf))
        # Near a minimum every gradient is mostly rounding, to which all the layers add. That is
        # no fault of a module's, so the repair may take few layers, and not all of them.
        most = min(_LAYERS_FOR_GRADIENT, max(len(self.layers) - 1, 1))
        raised = self.raise_scale(case, current)
        return raised or self.narrowed_to_a_cast(case, self.promote(case, most))

    def narrowed_to_a_cast(self, case: _Case, repair: _Repair | None) -> _Repair | None:
        """If one cast does the harm, name it, and promote only its module if that is as good.

        The module that shows such a fault may compute in fp32 already. Promoting it helps only
        because the modules that it calls then hand each other fp32.
        """
        if repair is None or (cast := self.harmful_cast(case)) is None:
            return repair
        added = set(promoted_in(repair.trial.plan)) - self.state.plan.keys()
        if added != {cast.module} and cast.module != ROOT and self.can_promote(cast.module):
            alone = self.attempt(case, [cast.module])
            repair = alone if alone.error <= self.enough(case.suspect, repair) else repair
        return replace(repair, cast=cast)

    def harmful_cast(self, case: _Case) -> Cast | None:
        """Find by bisection the cast without whose rounding there would be no fault."""

        def do_the_harm(casts: list[Cast]) -> bool:
            plan, scale = self.state.plan, self.scale_for(case.suspect)
            trial = self.trials.run(plan, scale, self.state.buffers, excused=casts)
            return self.error_in(case, trial) <= self.target(case.suspect)

        casts = case.casts
        if not (casts and do_the_harm(casts)):
            return None
        while middle := len(casts) // 2:
            casts = next(filter(do_the_harm, (casts[:middle], casts[middle:])), [])
        return casts[0] if casts else None

    def raise_scale(self, case: _Case, current: TrialRun) -> _Repair | None:
        """A higher loss scale costs nothing, so it is tried before any promotion."""
        if self.regions.dtype != torch.float16 or self.max_scale is None or self.scale is None:
            return None
        largest = max(self.ranks.gather(current.measurement.largest_gradient))
        room = torch.finfo(torch.float16).max / _SCALE_MARGIN / largest if largest else math.inf
        room = min(room, self.max_scale / self.scale)
        if room < 2:
            return None
        scale = self.scale * 2 ** math.floor(math.log2(min(room, 2**32)))
        trial = self.trials.run(self.state.plan, scale, self.state.buffers)
        error = self.error_in(case, trial)
        return _Repair(trial, error, scale) if error <= self.target(case.suspect) else None

    def promote(self, case: _Case, most_layers: float) -> _Repair | None:
        suspect, target = case.suspect, self.target(case.suspect)
        names: list[str] = []
        best = None
        for size in _WINDOWS:
            wider = [name for name in case.nearby[:size] if self.can_promote(name)]
            if wider != names:
                names, best = wider, self.attempt(case, wider)
                if best.error <= target:
                    break
        if best is None or not best.error < suspect.error / _LEAST_GAIN:
            return None
        enough = self.enough(suspect, best)
        # Drop what was not needed, in halves, beginning with the farthest.
        doubtful = [names] if len(names) > 1 else []
        needed: set[str] = set()
        while doubtful:
            group = doubtful.pop()
            rest = [name for name in names if name not in group]
            if rest and (repair := self.attempt(case, rest)).error <= enough:
                names, best = rest, repair
            elif middle := len(group) // 2:
                doubtful += [group[:middle], group[middle:]]
            else:
                needed.update(group)
            if len(needed) > _LARGEST_PROMOTION or len(needed & self.layers) > most_layers:
                return None
        return best if promoted_in(best.trial.plan) != promoted_in(self.state.plan) else None

    def attempt(self, case: _Case, names: list[str]) -> _Repair:
        """Promote `names`. A module that then raises on fp32 must follow, or stay in half."""
        scale = self.scale_for(case.suspect)
        changes = {name: Scope.OWN for name in names if name not in self.half_only}
        while True:
            plan = keeping_out_of_half({**self.state.plan, **changes}, self.outside_autocast)
            trial = self.trials.run(plan, scale, self.buffers_for(case.suspect))
            name = trial.refused_by
            if name is None or name in self.state.plan or changes.get(name) is Scope.HALF:
                break
            if name not in changes and self.can_promote(name):
                changes[name] = Scope.OWN
            elif name != ROOT and (name in changes or name in self.half_only):
                changes[name] = Scope.HALF
                self.half_only.add(name)
            else:
                break
        if trial.refused_by is None:
            self.cut_short = self.cut_short or trial.error
        return _Repair(trial, self.error_in(case, trial))

    def error_in(self, case: _Case, trial: TrialRun) -> float:
        if trial.error is not None:
            return math.inf
        own = case.suspect.error_in(trial.measurement)
        errors = self.ranks.gather((own, trial.measurement.gradients_are_finite))
        return errors[case.rank][0] if all(finite for _, finite in errors) else math.inf

    def target(self, suspect: Suspect) -> float:
        """Return the error at which there is no need to try more."""
        return min(suspect.tolerance(self.regions.dtype) / 2, suspect.error / _LEAST_GAIN)

    def enough(self, suspect: Suspect, best: _Repair) -> float:
        """Return the error at which a smaller promotion is as good as `best`."""
        return min(max(1.5 * best.error, self.target(suspect)), suspect.error / _LEAST_GAIN)

    def scale_for(self, suspect: Suspect) -> float | None:
        return self.scale if suspect.harm is Harm.GRADIENT else None

    def buffers_for(self, suspect: Suspect) -> list[str]:
        own = [suspect.victim] if suspect.harm is Harm.BUFFER and suspect.victim else []
        return [*self.state.buffers, *own]

    def can_promote(self, name: str) -> bool:
        covered = self.regions.covers(self.state.plan, name, Scope.OWN)
        return not covered and name not in self.half_only


def _identity(suspect: Suspect) -> tuple[str, bool]:
    return suspect.module, suspect.harm is Harm.BUFFER
