"""The verdict that a step will not be applied."""

from dataclasses import dataclass
from typing import Literal

from precision_plugin.replay.origin import Origin


@dataclass(frozen=True)
class DroppedStep:
    """What is done in place of the update, and why."""

    action: Literal["skip", "rollback", "rescale"]
    cause: str
    origin: Origin | None = None
    in_fp32_too: bool = False
    """Whether a replay in fp32 failed as well."""
    on_weak_evidence: bool = False
    """Whether only divergence="eager" would drop it. That never ends a run."""
    may_be_meant: bool = False
    """Whether the rollback is of finite weights, which the user may have changed on purpose."""
    is_requested: bool = False
    """Whether the user asked for the rollback, which then says nothing against the schedule."""
    is_not_finite: bool = False
    """Whether the rollback is of a state that holds NaN or infinity."""
    buffers: tuple[str, ...] = ()
    """If any are given, the rollback is of these running statistics alone."""

    @property
    def may_be_harmless(self) -> bool:
        """Whether the code itself makes the NaN, as a mean over nothing does. Bad data is not."""
        return self.in_fp32_too and not (self.origin and self.origin.field)

    @property
    def is_overflow(self) -> bool:
        """Whether stock drops this step too, and so everything but the update takes its course."""
        return self.action == "rescale"
