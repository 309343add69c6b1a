"""How far a real tensor is from its shadow. The figures stay on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

_SAMPLE = 2**16
_MASKED = -1e4
"""Masks are filled with this or less."""
_SHORTEST_ROW = 8
_BLANK = 0.02
"""A row of zeros is no accident of rounding if it should reach this share of the peak."""


def compare(real: Tensor, exact: Tensor, is_gradient: bool) -> list[Tensor]:
    """Return the figures that `relative_error` takes."""
    own, other = _sample(real).to(exact.dtype), _sample(exact).contiguous()
    kept = other.abs() < math.inf
    if not is_gradient:
        kept &= ~(torch.maximum(own, other) <= _MASKED)
    distance = vector_norm((own - other).where(kept, 0), dtype=torch.float64)
    size = vector_norm(other.where(kept, 0), dtype=torch.float64)
    if is_gradient:
        if other.numel() < exact.numel():
            # A few values may carry a gradient, as the labels do that of the logits. A sample that
            # misses them would be all underflow.
            size = size.fmax(vector_norm(exact) * math.sqrt(other.numel() / exact.numel()))
        return [distance, size, distance, size]
    if real.numel() == 1:
        size = size.clamp_min(1)  # a loss may well pass through zero
    peak = exact.amax()
    # An overflow in one token of a thousand would escape the sample.
    if real.ndim in (2, 3) and real.shape[-1] >= _SHORTEST_ROW:
        should_reach = _BLANK * torch.maximum(peak, -exact.amin())
        blank = (vector_norm(real, dim=-1) == 0) & (vector_norm(exact, dim=-1) > should_reach)
        distance = torch.maximum(distance, size * blank.any())
    return [distance, size, real.amax(), peak]


def relative_error(figures: Sequence[float]) -> float:
    """It is infinite if only the real tensor holds NaN or infinity."""
    distance, size, real_peak, exact_peak = figures
    if not math.isfinite(distance) or (exact_peak < math.inf and not real_peak < math.inf):
        return math.inf
    return distance / size if size else 0.0


def _sample(tensor: Tensor) -> Tensor:
    """Take elements in memory order, at a stride that falls in step with no dimension."""
    count = tensor.numel()
    if count <= _SAMPLE:
        return tensor
    step = next(each for each in range(count // _SAMPLE + 1, count) if math.gcd(each, count) == 1)
    return tensor.as_strided((count // step,), (step,))


class Readings:
    """Collects scalars on their devices, and reads them thousands at a time."""

    _BATCH = 8192

    def __init__(self) -> None:
        self._values: list[float] = []
        self._pending: list[Tensor] = []

    def add(self, scalars: Sequence[Tensor]) -> int:
        """Return the index that the first of them will have."""
        if len(self._pending) >= self._BATCH:
            self.read()
        self._pending += scalars
        return len(self._values) + len(self._pending) - len(scalars)

    def read(self) -> list[float]:
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, scalar in enumerate(self._pending):
            groups.setdefault((scalar.device, scalar.dtype), []).append(index)
        found: dict[int, float] = {}
        for indices in groups.values():
            stacked = torch.stack([self._pending[index] for index in indices])
            found.update(zip(indices, stacked.tolist(), strict=True))
        self._values += [found[index] for index in range(len(found))]
        self._pending = []
        return self._values
