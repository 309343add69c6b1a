"""Dynamic loss scaling, as pure state."""

from dataclasses import dataclass, replace
from typing import Self

import torch

FACTOR = 2.0
"""Growth and back-off, as in GradScaler. A power of two scales and unscales exactly."""

_CEILING = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class LossScale:
    """A scale that doubles after `growth_interval` good steps, and never goes below `floor`.

    The default is the scale of bf16 and fp32: always 1.
    """

    value: float = 1.0
    floor: float = 1.0
    growth_interval: int | None = None
    good_steps: int = 0

    def after_good_step(self) -> Self:
        if self.growth_interval is None:
            return self
        if self.good_steps + 1 < self.growth_interval:  # `replace` is slow for every step
            return type(self)(self.value, self.floor, self.growth_interval, self.good_steps + 1)
        grown = self.value * FACTOR
        return replace(self, value=grown if grown <= _CEILING else self.value, good_steps=0)

    def at(self, value: float, good_steps: int = 0) -> Self:
        """Move a dynamic scale to `value`, or as near as its floor allows."""
        if self.growth_interval is None:
            return self
        return replace(self, value=max(value, self.floor), good_steps=good_steps)

    def lower_values(self) -> list[float]:
        """Return the values that backing off would pass through, ending with the floor."""
        values = [self.value]
        while values[-1] > self.floor:
            values.append(max(values[-1] / FACTOR, self.floor))
        return values[1:]
