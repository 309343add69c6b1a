"""What one shadowed pass showed, as plain data in host memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from precision_plugin.base.model import ROOT


class ModuleCall(NamedTuple):
    """One call of a module, or the backward of that call."""

    module: str
    number: int
    backward: bool = False

    @property
    def forward(self) -> "ModuleCall":
        return ModuleCall(self.module, self.number)


TOP = ModuleCall(ROOT, -1)
"""The user's code around the model."""


class Handover(NamedTuple):
    """A tensor that was made in one module call and used in another."""

    giver: ModuleCall
    taker: ModuleCall | None
    """None for the result of the pass, and for what is sent to other ranks."""
    error: float
    """Relative to the shadow. It is infinite if only the real tensor overflowed."""
    time: int
    """An index into `Measurement.timeline`."""
    size: float = 0.0
    """The norm of the shadow, or of a sample of it."""


class WeightGradient(NamedTuple):
    """The gradients of one module's own weights, before any accumulation or reduction."""

    giver: ModuleCall
    error: float
    time: int


class Overflow(NamedTuple):
    """An fp16 op that made an infinity which its shadow lacks."""

    call: ModuleCall
    op: str
    location: str | None
    magnitude: float
    hidden: bool
    """Whether the module may remove it in a way that the shadow copies, such as a clamp."""
    time: int


class WrongChoices(NamedTuple):
    """How often one module's top-k, argmax, comparison or cast to integers was clearly wrong."""

    op: str
    location: str | None
    share: float
    time: int


class Cast(NamedTuple):
    """A line of a module's own code that casts to half, in any of its calls."""

    module: str
    location: str | None


class Peak(NamedTuple):
    """The largest magnitude that a module's forward computed in half, masks aside."""

    size: float
    op: str
    location: str | None


class Underflow(NamedTuple):
    """Counts of the values in the gradients that modules hand on, and in those of the weights."""

    lost: float
    """Those that are zero only in half."""
    total: float
    """Those that are not zero in fp32."""


@dataclass
class Measurement:
    """All errors are those of the real pass against its fp32 shadow."""

    dtype: torch.dtype
    scale: float | None = None
    """The loss scale of the backward, or None if none was watched."""
    result_is_finite: bool = True
    gradients_are_finite: bool = True
    handovers: list[Handover] = field(default_factory=list)
    weight_gradients: dict[str, WeightGradient] = field(default_factory=dict)
    overflows: list[Overflow] = field(default_factory=list)
    choices: dict[str, WrongChoices] = field(default_factory=dict)
    """By module, for choices that the result depends on."""
    casts: dict[Cast, int] = field(default_factory=dict)
    """With the time at which each first ran."""
    lost_updates: dict[str, float] = field(default_factory=dict)
    """For each half buffer that was updated, the share of its changes that were rounded away."""
    has_idle_updates: bool = False
    """Whether one was updated with no change due, which shows nothing of what it would lose."""
    largest_gradient: float = 0.0
    """The largest magnitude of any fp16 value in the backward, with the loss scale in it."""
    peaks: dict[str, Peak] = field(default_factory=dict)
    """By module."""
    underflow: Underflow | None = None
    """None unless a backward was seen, and was finite."""
    timeline: list[ModuleCall] = field(default_factory=list)
    """The call in which ops ran, each time that it changed."""
    ran_compiled_code: bool = False
    """If so, part of the pass was not seen. Audit an eager replay instead."""
    float8_modules: list[str] = field(default_factory=list)
    """Modules that compute in float8. Their rounding is not measured."""
    skipped_ops: dict[str, str] = field(default_factory=dict)
    """Ops that went without a shadow because it raised or did not fit, with the reason."""
    failure: str | None = None
    """Why nothing at all could be measured, if so."""
    peak_bytes: int = 0
    """The most memory that the shadows held."""
