"""What an audit concludes."""

from dataclasses import dataclass, field

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.suspects import Harm, Suspect
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import process_rank
from precision_plugin.diagnosis.sites import line_of_forward
from precision_plugin.numerics.regions import Plan
from precision_plugin.replay.origin import Kind, Origin


@dataclass(frozen=True)
class Finding:
    """A silent fault, and the repair that a replay has confirmed."""

    harm: Harm
    origin: Origin
    before: float
    """A relative error, or the share of wrong choices or lost updates. Infinite for an overflow."""
    after: float
    modules: list[str] = field(default_factory=list)
    """Those to promote."""
    scale: float | None = None
    """The loss scale to go up to."""
    victim: str | None = None
    """The module whose weights got a wrong gradient, or the buffer to keep in fp32."""
    shown_by: str | None = None
    """If `origin` is a cast to half, the module that magnified its rounding."""


@dataclass
class AuditVerdict:
    """The same on every rank. None of it has been put in force."""

    plan: Plan
    scale: float | None = None
    """A higher loss scale, if one is needed."""
    buffers: list[str] = field(default_factory=list)
    """Half buffers to keep in fp32, with `widen_buffers`."""
    findings: list[Finding] = field(default_factory=list)
    replays: int = 0
    unsettled: str | None = None
    """Why a suspect could not be tested, if so."""


def origin_of(suspect: Suspect, measurement: Measurement, tree: ModelTree) -> Origin:
    """Name the op too, if it is an overflow or a choice."""
    name, dtype, rank = suspect.module, measurement.dtype, process_rank()
    if suspect.harm in (Harm.OUTPUT, Harm.OVERFLOW):
        for call, op, location, magnitude, _, _ in measurement.overflows:
            if call == suspect.call:
                return Origin(
                    Kind.OVERFLOW, name, op, location, dtype, magnitude=magnitude, rank=rank
                )
    if suspect.harm is Harm.CHOICE:
        choices = measurement.choices[name]
        return Origin(Kind.INEXACT, name, choices.op, choices.location, dtype, rank=rank)
    backward = suspect.harm in (Harm.GRADIENT, Harm.INNER_GRADIENT)
    line = line_of_forward(tree.modules.get(name))
    return Origin(Kind.INEXACT, name, None, line, dtype, in_backward=backward, rank=rank)
