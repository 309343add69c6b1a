"""Thin the loss, scale and gradient norm of every step down to a few thousand spans.

A span is 1/200 as long as the run before it, so the record grows with the logarithm of the run.
It keeps its lowest and highest values beside the mean, so a spike of one step is never lost.
"""

import math
from collections.abc import Sequence
from typing import Any

SERIES = ("loss", "scale", "grad_norm")

_RESOLUTION = 200
_LONGEST = 5000


class Downsampler:
    """Gathers steps into spans."""

    def __init__(self) -> None:
        self._steps: list[tuple[int, float, float, float]] = []
        self._end = 0

    def add(self, step: int, loss: float, scale: float, grad_norm: float) -> dict[str, Any] | None:
        """Return a span's row, if one has ended."""
        rewound = self.cut() if self._steps and step <= self._steps[-1][0] else None
        if not self._steps:
            self._end = step + min(step // _RESOLUTION, _LONGEST)
        self._steps.append((step, loss, scale, grad_norm))
        return rewound or (self.cut() if step >= self._end else None)

    def cut(self) -> dict[str, Any] | None:
        """End the current span early."""
        if not self._steps:
            return None
        steps, *columns = zip(*self._steps, strict=True)
        self._steps = []
        span = {"type": "span", "step": steps[0], "last": steps[-1], "count": len(steps)}
        return span | dict(zip(SERIES, map(_low_mean_high, columns), strict=True))


def _low_mean_high(values: Sequence[float]) -> list[float | str]:
    ordered = [value for value in values if not math.isnan(value)] or [math.nan]
    figures = min(ordered), sum(values) / len(values), max(ordered)
    # JSON has no NaN or infinity. `float` reads these strings back.
    return [float(f"{each:.8g}") if math.isfinite(each) else str(each) for each in figures]
