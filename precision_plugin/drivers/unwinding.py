"""The ways in which a `ManualStep` leaves the user's function before its end."""

from torch import Tensor

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.replay.replay import Outcome
from precision_plugin.replay.undo import Undo
from precision_plugin.training.auditor import AuditedPass
from precision_plugin.training.run import Runtime


class Unwind(BaseException):
    """Leaves the user's function. It is no Exception, so that their handlers let it pass."""


class Failed(Unwind):
    """A backward was not finite, and needs a diagnosis."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Suspected(Unwind):
    """The audit has a suspect, which only replays can test."""

    def __init__(self, audit: AuditedPass, measurement: Measurement) -> None:
        self.audit, self.measurement = audit, measurement


class Dropped(Unwind):
    """The step is to be skipped or rolled back."""


class Reached(Unwind):
    """A replay has come to the backward that failed."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def capture_requires_grad(runtime: Runtime) -> Undo:
    """A function unwound between toggling an optimizer and untoggling it leaves weights frozen."""
    flags = [(weight, weight.requires_grad) for weight in runtime.state.trained.values()]

    def undo() -> None:
        for weight, flag in flags:
            weight.requires_grad = flag

    return undo
