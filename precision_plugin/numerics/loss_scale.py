"""Dynamic loss scaling, as pure state.

The scale moves as GradScaler's does. A fault in the backward looks like an overflow of the scale at
first, so the state also tells when the scale has fallen too far for that to be believed.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

FACTOR = 2.0
"""Growth and back-off, as in GradScaler. A power of two scales and unscales exactly."""

LARGE_FALL = 16.0
"""A healthy run's gradients seldom grow this much between two doublings of the scale."""

SMALLEST = torch.finfo(torch.float32).tiny
"""The least scale that can be divided by."""

_HOPELESS_FALL = LARGE_FALL**2
_LOWEST = 2.0**-24
"""The least number that fp16 can hold."""


@dataclass(frozen=True)
class LossScale:
    """A scale that halves at an overflow, and doubles after `growth_interval` good steps.

    The default is the scale of bf16 and fp32: always 1.
    """

    value: float = 1.0
    growth_interval: int | None = None
    good_steps: int = 0
    floor: float = 1.0
    """Gradients that are not finite at this scale are diagnosed."""
    lowest: float = 1.0
    """The scale never goes below this."""
    worked: float | None = None
    """The highest value that has had a good step, since the scale last grew."""
    in_doubt: bool = False
    """Whether the latest diagnosis found a fault in the backward, and no repair for it."""

    @classmethod
    def dynamic(cls, start: float, growth_interval: int, min_scale: float | None) -> Self:
        """With no `min_scale` the floor is 1, and gives way where a lower scale is finite."""
        floor = min_scale or min(start, 1.0)
        return cls(start, growth_interval, floor=floor, lowest=min_scale or min(start, _LOWEST))

    @property
    def is_dynamic(self) -> bool:
        return self.growth_interval is not None

    @property
    def is_suspect(self) -> bool:
        """Whether gradients that overflow now need a diagnosis."""
        has_fallen = self.worked is not None and self.value * LARGE_FALL <= self.worked
        return self.in_doubt or has_fallen or self.value <= self.floor

    @property
    def can_fall(self) -> bool:
        """Whether backing off may still help, with no diagnosis to say so."""
        if self.worked is not None and self.value <= min(self.floor, self.worked / _HOPELESS_FALL):
            return False
        return self.value > self.lowest

    def after_good_step(self, factor: float = FACTOR, value: float | None = None) -> Self:
        """`value` is the next one, if a framework's own scaler chooses it."""
        if self.growth_interval is None:
            return self
        good_steps = self.good_steps + 1
        if value is None:
            value = self.value
            if good_steps >= self.growth_interval:
                grown, good_steps = _in_fp32(value * factor), 0
                value = grown if grown < math.inf else value
        worked = self.value if value > self.value else max(self.value, self.worked or 0)
        # `replace` is too slow for every step.
        return type(self)(value, self.growth_interval, good_steps, self.floor, self.lowest, worked)

    def after_overflow(self, factor: float = 1 / FACTOR, value: float | None = None) -> Self:
        value = _in_fp32(self.value * factor) if value is None else value
        return replace(self, value=max(value, self.lowest), good_steps=0)

    def as_seen(self, value: float) -> Self:
        """Take the value of a scaler that is only observed. It has no floor, and may reach 0."""
        return self.moved_by_scaler(self.value, max(value, SMALLEST))

    def at(self, value: float, good_steps: int = 0) -> Self:
        """Move a dynamic scale to a value that is known to be right, and forget its history."""
        if self.growth_interval is None:
            return self
        value = max(value, self.lowest)
        worked = value if good_steps else None
        return replace(self, value=value, good_steps=good_steps, worked=worked, in_doubt=False)

    def moved_by_scaler(self, before: float, value: float) -> Self:
        """The user's own scaler has gone from `before` to `value`."""
        return replace(self, value=value, worked=before if value > before else self.worked)

    def cleared(self, finite_at: float) -> Self:
        """A replay was finite at a lower scale, so the overflows are the scale's own."""
        return replace(self, floor=min(self.floor, finite_at), worked=None, in_doubt=False)

    def put_back(self, start: float) -> Self:
        """No scale helps, so undo the fall. `start` is for a run in which none has worked yet."""
        if self.growth_interval is None:
            return self
        return replace(self, value=max(self.worked or start, self.value), in_doubt=True)

    def lower_values(self) -> list[float]:
        """Return the values that backing off would pass through, ending with the floor."""
        values = [self.value]
        while values[-1] > self.floor:
            values.append(max(values[-1] / FACTOR, self.floor))
        return values[1:]

    def values_to_probe(self) -> list[float]:
        """Return, highest first, the few lower scales that show whether any will do."""
        values = [self.floor] if self.value > self.floor else []
        # If a scale has worked, gradients that need a far lower one are a fault.
        last = max(self.value / LARGE_FALL, self.lowest) if self.worked else self.lowest
        value = min(self.value, self.floor)
        while value > last:
            values.append(value := max(value / LARGE_FALL, last))
        return values


def _in_fp32(value: float) -> float:
    """GradScaler keeps its scale in an fp32 tensor."""
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()
