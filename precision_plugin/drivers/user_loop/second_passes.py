"""A forward that follows a backward which was not finite, with its gradients thrown away.

It is one of two things. The loop has given up the step, as after `if not norm.isfinite()`. Or it is
SAM, which has moved the weights along those gradients and means to move them back. Then the weights
are NaN for a while, which is no damage: the step is dropped for its first cause.

If that happens in the very first step, and SAM goes back by subtracting, it takes a rollback.
"""

from torch import Tensor, no_grad
from torch.optim import Optimizer

from precision_plugin.base.parallel import local
from precision_plugin.base.ranks import ALONE
from precision_plugin.drivers.user_loop.window import Window
from precision_plugin.numerics import gradients, norms
from precision_plugin.numerics.finite import is_finite
from precision_plugin.numerics.masters import weights_of
from precision_plugin.policy.validation import evaluates_again
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.drops import DropHandler


class SecondPasses:
    """Tells the two apart, and keeps the weights of a loop that could not move them back."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._are_expected = False
        self._spoilt: list[Optimizer] = []
        """Those that the latest backward has left with gradients, if they are not finite."""
        self._weights: list[tuple[Tensor, Tensor]] = []

    def after_backward(self, window: Window) -> None:
        """SAM mostly goes back by subtracting what it added, which does not undo a NaN."""
        self._are_expected |= window.has_begun_again
        if window.drop is None:
            self._weights, self._spoilt = [], []
            return
        optimizers = self._state.optimizers if self._state.visible() else ()
        self._spoilt = [each for each in optimizers if gradients.gradients_of(weights_of([each]))]
        is_first = not (self._weights or window.has_begun_again or window.weights_are_spoilt)
        if is_first and (self._are_expected or any(map(evaluates_again, self._state.optimizers))):
            self._weights = [(p, gradients.host_copy(p)) for p in self._state.visible()]

    def is_given_up(self, window: Window, drops: DropHandler) -> bool:
        """Call before a forward or a backward: `zero_grad` may come before either."""
        if window.drop is None or not any(map(_was_cleared, self._spoilt)):
            return False
        self._spoilt = []
        if window.drop.action != "rollback" and drops.find_nonfinite_state(self._state.ranks):
            self._are_expected = window.weights_are_spoilt = True
            return False
        self._weights = []
        return True

    def before_step(self, window: Window) -> None:
        if window.weights_are_spoilt:
            window.undo_effects()
        kept, self._weights = self._weights, []
        with no_grad():
            for weight, value in kept:
                if not is_finite(local(weight)):
                    local(weight).copy_(local(value))


def _was_cleared(optimizer: Optimizer) -> bool:
    return norms.read(ALONE, (), weights_of([optimizer]))[1] == 0
