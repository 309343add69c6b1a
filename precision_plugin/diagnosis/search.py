"""Find the smallest set of modules whose promotion makes a replay finite.

The trace proposes and the replay decides. Starting from the module in which the fault was born,
the region widens until the replay is finite: the module's own ops, its subtree, then each
ancestor's subtree. Then whatever was not needed is dropped again.

The only repair that is tried is a promotion. Where cuDNN's attention gives NaN, another back end of
`scaled_dot_product_attention` might be a cheaper one.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import nn

from precision_plugin.base import error_kinds
from precision_plugin.base.model import ROOT, lineage, parent_of
from precision_plugin.diagnosis.trace import Trace
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.regions import Plan, Regions, Scope, promoted_in
from precision_plugin.numerics.tf32 import tf32_may_be_on, tf32_off
from precision_plugin.replay.origin import Kind, Origin
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import Replay

_TOLERANCE = 0.05
"""How far a narrower repair may move the loss. Further than this, it is finite by luck."""


@dataclass(frozen=True)
class Repair:
    """A plan under which a replay was finite."""

    plan: Plan
    blamed: dict[str, Origin]
    """Each newly promoted module, and the origin that led to it."""


class Why(Enum):
    """Why there is no repair."""

    NOT_REPRODUCED = auto()
    OUT_OF_MEMORY = auto()
    CANNOT_RUN_AGAIN = auto()
    FAILS_IN_FP32 = auto()
    FAILS_AROUND_HALF_ONLY = auto()
    HALF_ONLY = auto()
    TF32 = auto()


@dataclass(frozen=True)
class NoRepair:
    """The result of a search in which no promotion helped."""

    why: Why
    origin: Origin | None = None
    error: Exception | None = None
    """What kept a replay from being made, if anything did."""


def find_repair(
    replay: Replay, regions: Regions, scale: float | None, failed: Outcome | None = None
) -> Repair | NoRepair:
    """Search from the plan in force, which is left in force. No `scale` means no backward.

    If the run that `failed` raised, a replay under that plan must raise likewise.
    """
    search = _Search(replay, regions, scale)
    try:
        return search.run(failed)
    except _OutOfMemory as stopped:
        return NoRepair(Why.OUT_OF_MEMORY, search.first_origin, stopped.args[0])


def probe_in_fp32(
    replay: Replay, regions: Regions, scale: float | None, traced: bool = False
) -> Outcome:
    with regions.trying(all_in_fp32(regions)):
        return replay.probe(scale, Trace if traced else None)


def all_in_fp32(regions: Regions) -> Plan:
    return regions.around_half_only({**regions.plan, ROOT: Scope.FORCED})


def is_the_users_own(
    replay: Replay, regions: Regions, scale: float | None, failed: Outcome
) -> bool:
    """Whether a replay in fp32 raises the same, and not because torch refused a NaN."""
    traced = isinstance(failed.error, RuntimeError | ValueError)
    outcome = probe_in_fp32(replay, regions, scale, traced)
    return outcome.repeats(failed) and not any(o.refused_by_torch for o in outcome.origins)


def keeping_out_of_half(plan: Plan, outside: set[str]) -> Plan:
    """Keep out of half what the user runs `outside` autocast, when its caller is promoted."""
    kept = [
        name
        for name in sorted(outside)
        if parent_of(name) not in outside and Scope.OWN in map(plan.get, lineage(name)[1:])
    ]
    return {**dict.fromkeys(kept, Scope.KEPT), **plan}


class _OutOfMemory(Exception):
    """Ends a search, since a replay did not fit."""


class _Search:
    """The state of one search."""

    def __init__(self, replay: Replay, regions: Regions, scale: float | None) -> None:
        self.replay, self.regions, self.scale = replay, regions, scale
        self.base = regions.plan
        self.blamed: dict[str, Origin] = {}
        self.first_origin: Origin | None = None
        self.tried: dict[frozenset[tuple[str, Scope]], float | None] = {}
        """The loss of each plan that was tried, or None where it failed."""
        self.reference = 0.0

    def run(self, failed: Outcome | None) -> Repair | NoRepair:
        plan = self.base
        outcome = self.probe(plan, traced=True)
        if outcome.ok or (failed and failed.error and not outcome.repeats(failed)):
            return NoRepair(Why.NOT_REPRODUCED)
        is_new = failed is not None and failed.error is None
        if outcome.error and is_new and self.raises_in_fp32_too(outcome):
            outcome.error.add_note(f"A replay raised it here:\n{outcome.stack}")
            return NoRepair(Why.CANNOT_RUN_AGAIN, error=outcome.error)
        self.first_origin = _cause(outcome)
        in_a_module = next((each for each in outcome.origins if each.module is not None), None)
        while not outcome.ok:
            origin = _cause(outcome)
            wider = self.widen(plan, origin)
            if wider is None:
                return self.explain(plan, origin)
            name, scope = wider
            plan, self.blamed[name] = {**plan, name: scope}, self.inherited_blame(origin)
            outcome = self.probe(plan, traced=True)
            if scope is Scope.HALF and (outcome.error is None or _cause(outcome).module != name):
                self.regions.half_only_classes.add(type(self.regions.tree.modules[name]))
        self.reference = outcome.loss
        plan = self.drop(plan, [name for name in plan if plan[name] is not self.base.get(name)])
        for name in self.added(plan):
            plan = self.narrow(plan, name)
        blamed = {name: self.blame(name) for name in self.added(plan)}
        # Since a promotion helps, a NaN in the batch was not the cause: the model masks it.
        for name, origin in blamed.items():
            blamed[name] = in_a_module or origin if origin.kind is Kind.INPUT else origin
        return Repair(self.completed(plan), blamed)

    def raises_in_fp32_too(self, outcome: Outcome) -> bool:
        return is_the_users_own(self.replay, self.regions, self.scale, outcome)

    def widen(self, plan: Plan, origin: Origin) -> tuple[str, Scope] | None:
        """Return the next thing to try for `origin`, or None once fp32 is exhausted."""
        name = origin.module
        if name is None:  # bad data, most likely: go straight to the test that settles it
            ladder = [(ROOT, Scope.TREE)]
        else:
            ladder = [(name, Scope.OWN), *((each, Scope.TREE) for each in lineage(name))]
            if self.is_side_effect(origin):
                # An earlier promotion handed it fp32. Either it follows, or we go round it.
                for scope in (Scope.OWN, Scope.TREE) if name != ROOT else (Scope.OWN,):
                    if not self.regions.covers(plan, name, scope):
                        return name, scope
                if name != ROOT and plan.get(name) is not Scope.HALF:
                    return name, Scope.HALF
            elif origin.kind is Kind.RAISED or origin.dtype in HALF:
                # If it is still in half when all is in fp32, the module casts for itself.
                ladder += [(each, Scope.FORCED) for each in lineage(name)]
        return next((rung for rung in ladder if not self.regions.covers(plan, *rung)), None)

    def is_side_effect(self, origin: Origin) -> bool:
        assert self.first_origin is not None
        first = self.first_origin
        same_line = first.kind is Kind.RAISED and origin.location == first.location
        overflows = "without overflow" in (origin.message or "")
        return origin.kind is Kind.RAISED and not (
            overflows or (same_line and origin.op == first.op)
        )

    def inherited_blame(self, origin: Origin) -> Origin:
        return next(reversed(self.blamed.values())) if self.is_side_effect(origin) else origin

    def explain(self, plan: Plan, origin: Origin) -> NoRepair:
        """Say why nothing helps."""
        plan = self.completed(plan)
        if origin.module is not None:
            pinned = any(plan.get(name) is Scope.HALF for name in lineage(origin.module))
            if self.is_side_effect(origin):
                return NoRepair(Why.HALF_ONLY, self.first_origin)
            if pinned or (origin.kind is Kind.OVERFLOW and self.regions.dtype != torch.float32):
                return NoRepair(Why.HALF_ONLY, origin)
            if tf32_may_be_on(self.regions.tree.device):
                with tf32_off():
                    if self.probe(plan).ok:
                        return NoRepair(Why.TF32, origin)
        wholly = Scope.HALF not in plan.values()
        return NoRepair(Why.FAILS_IN_FP32 if wholly else Why.FAILS_AROUND_HALF_ONLY, origin)

    def drop(self, plan: Plan, names: list[str]) -> Plan:
        """Undo as many of the changes to `names` as possible, trying them in halves."""
        if not names:
            return plan
        without = {**self.base, **{k: scope for k, scope in plan.items() if k not in names}}
        if self.works(without):
            return without
        middle = len(names) // 2
        return self.drop(self.drop(plan, names[:middle]), names[middle:]) if middle else plan

    def narrow(self, plan: Plan, name: str) -> Plan:
        """Replace a promoted subtree by the parts of it that are needed."""
        children = [
            child
            for child in self.regions.tree.children(name)
            if plan.get(child, Scope.OWN) is Scope.OWN
        ]
        if plan.get(name) is not Scope.TREE or not children:
            return plan
        parts = {**plan, name: Scope.OWN, **dict.fromkeys(children, Scope.TREE)}
        if isinstance(self.regions.tree.modules.get(name), nn.ModuleList | nn.ModuleDict):
            del parts[name]  # it has no ops of its own
        narrowed = self.drop(parts, [each for each in (name, *children) if each in parts])
        for child in children:
            narrowed = self.narrow(narrowed, child)
        return narrowed if narrowed != parts and self.works(narrowed) else plan

    def works(self, plan: Plan) -> bool:
        key = frozenset(plan.items())
        if key not in self.tried:
            self.probe(plan)
        loss = self.tried[key]
        if not math.isfinite(self.reference):  # it is excused, and so tells nothing
            return loss is not None
        margin = _TOLERANCE * max(abs(self.reference), 1)
        return loss is not None and abs(loss - self.reference) <= margin

    def probe(self, plan: Plan, traced: bool = False) -> Outcome:
        with self.regions.trying(self.completed(plan)):
            outcome = self.replay.probe(self.scale, Trace if traced else None)
        if outcome.error is not None and error_kinds.is_out_of_memory(outcome.error):
            raise _OutOfMemory(outcome.error)
        self.tried[frozenset(plan.items())] = outcome.loss if outcome.ok else None
        return outcome

    def completed(self, plan: Plan) -> Plan:
        plan = self.regions.around_half_only(plan)
        return keeping_out_of_half(plan, self.replay.outside_autocast)

    def added(self, plan: Plan) -> list[str]:
        return [name for name in promoted_in(plan) if plan[name] is not self.base.get(name)]

    def blame(self, name: str) -> Origin:
        return next(self.blamed[each] for each in lineage(name) if each in self.blamed)


def _cause(outcome: Outcome) -> Origin:
    origins = outcome.origins or [Origin(Kind.UNSEEN, ROOT)]
    if origins[0].kind is Kind.MIXED:  # name the infinity in the batch, not the op that met it
        return next((origin for origin in origins if origin.module is None), origins[0])
    return origins[0]
