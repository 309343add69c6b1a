"""Find the modules that are finite but wrong in half precision.

Error against fp32 builds up slowly in any deep model, and all that follows a faulty module is wrong
too. So the suspect is the first module that hands on far more error than it was given. A replay
decides: with the suspect's own ops in fp32, and then with the modules that ran just before it,
since what it magnifies may be their rounding. If no few modules remove the error, it is let go.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from precision_plugin.diagnosis.boundaries import Boundary, Frame, Recording, errors
from precision_plugin.diagnosis.origin import Kind, Origin
from precision_plugin.diagnosis.rehearsal import Rehearsal, Take
from precision_plugin.diagnosis.search import keeping_out_of_half
from precision_plugin.diagnosis.sites import line_of_forward
from precision_plugin.numerics.regions import Plan, Scope, promoted_in
from precision_plugin.ranks import process_rank

_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.05}
"""A relative error below this is ordinary rounding."""
_JUMP = 5
"""A suspect hands on at least this many times the error that it was given."""
_CURE = 3
"""A repair divides the error by at least this."""
_WINDOWS = (1, 4, 24)
_LARGEST_REPAIR = 8
_MAX_ACQUITTALS = 4


@dataclass(frozen=True)
class Finding:
    origin: Origin
    modules: list[str]
    """Those whose promotion repairs it."""
    before: float
    """The relative error of what the origin handed on. Infinite if that overflowed."""
    after: float


@dataclass(frozen=True)
class _Suspect:
    boundary: Boundary
    error: float
    nearby: list[str]
    """Its module, and then those that ran before, the latest first."""
    rank: int


@dataclass(frozen=True)
class _Trial:
    plan: Plan
    take: Take
    error: float


def find_silent_faults(
    rehearsal: Rehearsal, half: Take, exact: Recording
) -> tuple[Plan, list[Finding]]:
    """`half` was taken under the plan in force. Return a plan that a replay has confirmed."""
    return _Search(rehearsal, half, exact).run()


class _Search:
    def __init__(self, rehearsal: Rehearsal, half: Take, exact: Recording) -> None:
        self.rehearsal, self.exact = rehearsal, exact
        self.regions, self.ranks = rehearsal.regions, rehearsal.ranks
        self.tolerance = _TOLERANCE[self.regions.dtype]
        self.plan, self.take = self.regions.plan, half
        self.outside_autocast = set().union(*self.ranks.gather(half.outside_autocast))
        self.acquitted: set[str] = set()

    def run(self) -> tuple[Plan, list[Finding]]:
        findings: list[Finding] = []
        confirmed = self.plan, list(findings)
        while len(self.acquitted) < _MAX_ACQUITTALS:
            if (suspect := self.ranks.first(next(self.suspects(), None))) is None:
                break
            if (repair := self.repair(suspect)) is None:
                self.acquitted.add(suspect.boundary.giver.module)
                continue
            added = [name for name in promoted_in(repair.plan) if name not in self.plan]
            findings.append(Finding(self.origin(suspect), added, suspect.error, repair.error))
            self.plan, self.take = repair.plan, repair.take
            # A repair can bring to light an overflow further on, which the model was hiding.
            if self.ranks.all(self.take.is_sound):
                confirmed = self.plan, list(findings)
        return confirmed

    def suspects(self) -> Iterator[_Suspect]:
        given: dict[Frame, float] = defaultdict(float)
        ran: dict[str, None] = {}
        for boundary, error in errors(self.take.recording, self.exact).items():
            name = boundary.giver.module
            ran[name] = ran.pop(name, None)
            jumped = error > max(self.tolerance, _JUMP * given[boundary.giver])
            if jumped and name not in self.acquitted:
                nearby = list(reversed(ran))[: max(_WINDOWS)]
                yield _Suspect(boundary, error, nearby, self.ranks.rank)
            given[boundary.taker] = max(given[boundary.taker], error)

    def repair(self, suspect: _Suspect) -> _Trial | None:
        names: list[str] = []
        best = None
        for size in _WINDOWS:
            wider = [name for name in suspect.nearby[:size] if self.can_promote(self.plan, name)]
            if wider != names:
                names, best = wider, self.attempt(suspect, wider)
                if best.error <= min(self.tolerance / 2, suspect.error / _CURE):
                    break
        if best is None or not best.error < suspect.error / _CURE:
            return None
        enough = min(max(1.5 * best.error, self.tolerance / 2), suspect.error / _CURE)
        # Drop what was not needed, in halves, beginning with the farthest.
        doubtful = [names] if len(names) > 1 else []
        while doubtful:
            group = doubtful.pop()
            rest = [name for name in names if name not in group]
            if rest and (trial := self.attempt(suspect, rest)).error <= enough:
                names, best = rest, trial
            elif middle := len(group) // 2:
                doubtful += [group[:middle], group[middle:]]
        return best if len(names) <= _LARGEST_REPAIR else None

    def attempt(self, suspect: _Suspect, names: list[str]) -> _Trial:
        """Promote `names`, and any module that then raises because it is handed fp32."""
        plan = {**self.plan, **dict.fromkeys(names, Scope.OWN)}
        plan = dict(keeping_out_of_half(plan, self.outside_autocast))
        take = self.rehearsal.take(plan)
        if take.error is not None:
            follower = self.ranks.first(take.refused_by)
            if follower is not None and self.can_promote(plan, follower):
                return self.attempt(suspect, [*names, follower])
            return _Trial(plan, take, math.inf)
        own = errors(take.recording, self.exact, [suspect.boundary]).get(suspect.boundary, math.inf)
        return _Trial(plan, take, self.ranks.gather(own)[suspect.rank])

    def can_promote(self, plan: Plan, name: str) -> bool:
        return not self.regions.covers(plan, name, Scope.OWN)

    def origin(self, suspect: _Suspect) -> Origin:
        """Name the op too, if it is an overflow that the module swallowed."""
        name, dtype = suspect.boundary.giver.module, self.regions.dtype
        overflows = self.rehearsal.overflows(self.plan) if dtype == torch.float16 else []
        location = line_of_forward(self.regions.tree.modules.get(name))
        inexact = Origin(Kind.INEXACT, name, location=location, dtype=dtype)
        own = next((each for each in overflows if each.module == name), inexact)
        return self.ranks.gather(replace(own, rank=process_rank()))[suspect.rank]
