"""Notice a loss that is far above its recent level. That is a suspicion, not yet evidence."""

import math
from dataclasses import dataclass

LONGEST = 25
"""After this many high steps in a row, a loss that nothing explains is the new level."""

_SPREADS = 6
_RATE_UP, _RATE_DOWN = 0.02, 0.1

# For how many steps a loss has been high, and by how many margins it must then be.
_SERIOUS = {1: 100, 5: 10, LONGEST: 1}
_VAST = {2: 10_000, 5: 100, LONGEST: 10}


def margins_needed(lasted: int, table: dict[int, int] = _SERIOUS) -> float:
    """The milder the damage, the longer it must have lasted: healthy runs stumble and recover."""
    return min((count for steps, count in table.items() if lasted >= steps), default=math.inf)


@dataclass
class LossMonitor:
    """Follows one loss, which may be negative or near zero: nothing here is a ratio of losses."""

    level: float = 0.0
    spread: float = 0.0
    """The usual change from one step to the next."""
    lasted: int = 0
    """For how many steps in a row the loss has been high. The level stands still meanwhile."""
    excess: float = 0.0
    """How far the latest loss was above the level."""
    step: int = 0
    _previous: float = 0.0
    _seen: int = 0

    @property
    def margin(self) -> float:
        """A loss is high if it has doubled, and has also left its noise behind."""
        return max(self.level, _SPREADS * self.spread)

    @property
    def is_vast(self) -> bool:
        """Whether the loss is so high that it takes no replay to show that harm was done."""
        return self.excess >= margins_needed(self.lasted, _VAST) * max(self.margin, 1)

    def see(self, step: int, loss: float) -> None:
        self.step, self.excess = step, loss - self.level
        high = self.excess > self.margin
        if self._seen and high and self.lasted < LONGEST:
            self.lasted += 1
            return
        if high or not self._seen:
            self.level, self.spread, self._seen = loss, abs(loss) / _SPREADS, 1
        else:
            self._seen += 1
            rate = _RATE_UP if self.excess > 0 else _RATE_DOWN
            self.level += self.excess * max(rate, 1 / self._seen)
            self.spread += (abs(loss - self._previous) - self.spread) * _RATE_DOWN
        self._previous, self.lasted = loss, 0
