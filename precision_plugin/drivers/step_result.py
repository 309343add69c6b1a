"""What a step gives back to the user."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepResult:
    """How one call of `Guard.step` went."""

    applied: bool
    """Whether the optimizer stepped."""
    loss: float
    """With several ranks, their mean."""
    grad_norm: float
    """The norm of the unscaled gradients, before clipping. NaN if the step was not applied."""
    outputs: list[Any] = field(default_factory=list)
    """For each micro-batch, what `loss_fn` returned beside its loss, detached."""
