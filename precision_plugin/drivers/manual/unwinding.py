"""Leave the user's function before its end, and know how far a later run of it has got.

[Note: unwinding]
A backward in the middle of a function cannot be diagnosed where it is. So the function is left by
an exception, replayed up to that backward, and then run again for real. Its earlier backwards and
optimizer steps have taken effect by then, and must not do so twice:

    first run   backward  step  backward (fails, and unwinds)
    a probe     repeats   skips reaches it, and returns its loss
    next run    repeats   skips backward  step  ...

`Progress` counts them, and so tells a run that is repeating from one that is live.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.healing.auditor import AuditedPass
from precision_plugin.numerics import gradients
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.undo import Undo
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.update import Updater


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
    """A probe has come to the backward that failed."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


class Progress:
    """Counts backwards and optimizer steps, and holds the gradients while they are repeated."""

    def __init__(self, state: TrainingState, updater: Updater) -> None:
        self._state, self._updater = state, updater
        self._done = 0
        """How many have taken effect."""
        self._seen = 0
        """How many the present run of the function has reached."""
        self._is_probe = False
        self._held: gradients.Stash | None = None
        """The gradients as they were when the function was unwound."""

    @property
    def is_live(self) -> bool:
        """Whether what the function does now counts."""
        return not self._is_probe and self._seen >= self._done

    def begin_run(self) -> None:
        self._seen = 0
        self._resume_if_live()

    def advance(self) -> None:
        self._done += self.is_live
        self._seen += 1
        self._resume_if_live()

    def hold_gradients(self) -> None:
        """Call once the function has been unwound."""
        if self._held is None:
            self._held = gradients.copy(self._updater.unscaled_weights())

    def probe(self, function: Callable[[], Any]) -> Tensor | None:
        """Run up to the first backward that has not taken effect, and return its loss."""
        self._seen, self._is_probe = 0, True
        try:
            function()
        except Reached as reached:
            return reached.loss.sum()
        finally:
            self._is_probe = False
            self._state.discard_gradients()
        return None

    def stop_a_probe_at(self, loss: Tensor) -> None:
        if self._is_probe and self._seen >= self._done:
            raise Reached(loss)

    def _resume_if_live(self) -> None:
        if self._held is not None and self.is_live:
            self._state.discard_gradients()
            gradients.put_back(self._held)
            self._held = None


def capture_requires_grad(weights: Iterable[Tensor]) -> Undo:
    """A function unwound between toggling an optimizer and untoggling it leaves weights frozen."""
    flags = [(weight, weight.requires_grad) for weight in weights]

    def undo() -> None:
        for weight, flag in flags:
            weight.requires_grad = flag

    return undo
