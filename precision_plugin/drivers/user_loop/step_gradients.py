"""The gradients of one step, in a loop whose user can see them between our calls.

They are scaled for each backward, and unscaled before the user's code can see them, except for any
scale that is the user's own. That code may edit them, so they are fingerprinted: an edit is checked
again at the step, and a replay, which could not make it again, starts from a copy.

An edit through `.data` is not seen. If it makes a NaN, the weights are rolled back.
"""

from collections.abc import Sequence

from torch import Tensor

from precision_plugin.numerics import gradients
from precision_plugin.training.counters import Counters


class StepGradients:
    """Knows at which scale they are, and whether they are as we left them."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.users_scale = 1.0
        """What is left in them when they are unscaled."""
        self.are_scaled = False
        self._as_left = self._when_finite = gradients.NO_GRADIENTS

    @property
    def to_scaled(self) -> float:
        """The factor that would take them from where they are to the run's scale."""
        return 1.0 if self.are_scaled else self._counters.scale.value / self.users_scale

    def scale(self, weights: Sequence[Tensor]) -> None:
        if self._as_left[0]:
            gradients.multiply(weights, self.to_scaled)
        self.are_scaled = True

    def unscale(self, weights: Sequence[Tensor]) -> None:
        if weights and self.are_scaled:
            gradients.multiply(weights, self.users_scale / self._counters.scale.value)
            self.are_scaled = False

    def copy(self, weights: Sequence[Tensor]) -> gradients.Stash:
        """Return them with no scale at all. They must be unscaled."""
        stash = gradients.copy(weights)
        for _, gradient in stash if self.users_scale != 1 else ():
            gradient.div_(self.users_scale)
        return stash

    def take_note(self, weights: Sequence[Tensor], are_finite: bool = False) -> bool:
        """Return whether they have been edited since the last note."""
        before, self._as_left = self._as_left, gradients.fingerprint(weights)
        if are_finite:
            self._when_finite = self._as_left
        return before != self._as_left

    def note_finite(self, weights: Sequence[Tensor]) -> None:
        """They have been edited in a way that keeps them finite."""
        self._when_finite = gradients.fingerprint(weights)

    def are_known_finite(self, weights: Sequence[Tensor]) -> bool:
        return gradients.fingerprint(weights) == self._when_finite
