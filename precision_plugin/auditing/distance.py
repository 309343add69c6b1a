"""How far a real tensor is from its shadow. The figures stay on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

_SAMPLE = 2**16
_MASKED = -1e4
"""Masks are filled with this or less."""
_SHORTEST_ROW = 8
_BLANK = 0.02
"""A row of zeros is no accident of rounding if it should reach this share of the peak."""
_FIGURES = 4
"""How many `compare` gives for each pair."""

_FIGURES_PER_READ = 8192
_SMALL = 2**12
"""Up to this many elements, a comparison takes no longer than its twenty ops take to launch."""
_LEAST_ROOM = 128
"""torch's CUDA allocator gives any tensor the room of this many fp32 values."""


def compare(real: Tensor, exact: Tensor, is_gradient: bool, tiny: float = 0.0) -> Tensor:
    """Compare each `real[i]` with `exact[i]`. Row `i` has the figures that `relative_error` takes.

    Tensors that are too large to be compared in full must come one at a time. For a gradient the
    last two figures count the values below `tiny` that became zero, and all that should not be.
    """
    count = math.prod(real.shape[1:])
    own, other = _sample(real, count).to(exact.dtype), _sample(exact, count).contiguous()
    kept = other.abs() < math.inf
    if not is_gradient:
        kept &= ~(torch.maximum(own, other) <= _MASKED)
    distance = vector_norm((own - other).where(kept, 0), dim=1, dtype=torch.float64)
    size = vector_norm(other.where(kept, 0), dim=1, dtype=torch.float64)
    if is_gradient:
        if (sampled := other.shape[1]) < count:
            # A few values may carry a gradient, as the labels do that of the logits. A sample that
            # misses them would be all underflow.
            size = size.fmax(vector_norm(exact) * math.sqrt(sampled / count))
        wanted = other != 0
        lost = wanted & (own == 0) & (other.abs() < tiny)
        counts = (each.sum(1, dtype=torch.float64) * (count / sampled) for each in (lost, wanted))
        return torch.stack([distance, size, *counts], 1)
    if count == 1:
        size = size.clamp_min(1)  # a loss may well pass through zero
    if real.ndim == 1:
        real, exact = real[:, None], exact[:, None]  # `amax` over no dimension is over all
    within = tuple(range(1, real.ndim))
    peak = exact.amax(within)
    # An overflow in one token of a thousand would escape the sample.
    if len(within) in (2, 3) and real.shape[-1] >= _SHORTEST_ROW:
        should_reach = _BLANK * torch.maximum(peak, -exact.amin(within))
        real_rows, exact_rows = (vector_norm(each, dim=-1).flatten(1) for each in (real, exact))
        blank = (real_rows == 0) & (exact_rows > should_reach[:, None])
        distance = torch.maximum(distance, size * blank.any(1))
    return torch.stack([distance, size, real.amax(within), peak], 1)


def relative_error(figures: Sequence[float]) -> float:
    """It is infinite if only the real tensor holds NaN or infinity."""
    distance, size, real_peak, exact_peak = figures
    if not math.isfinite(distance) or (exact_peak < math.inf and not real_peak < math.inf):
        return math.inf
    return distance / size if size else 0.0


def _sample(stacked: Tensor, count: int) -> Tensor:
    """Return a row for each tensor, which has `count` elements.

    Of a large one, take elements in memory order, at a stride that falls in step with no dimension.
    """
    if count <= _SAMPLE:
        return stacked.reshape(stacked.shape[0], count)
    step = next(each for each in range(count // _SAMPLE + 1, count) if math.gcd(each, count) == 1)
    return stacked.as_strided((1, count // step), (0, step))


class _Alike(NamedTuple):
    """Copies of small tensors that can be stacked, and the index of each pair's figures."""

    real: list[Tensor]
    exact: list[Tensor]
    indices: list[int]


class Readings:
    """Collects figures on their devices, and reads them thousands at a time.

    Each figure has an index at once, and a value after `read`.
    """

    def __init__(self, tiny: float = 0.0) -> None:
        """`tiny` is as for `compare`."""
        self._tiny = tiny
        self._values: list[float] = []
        self._read_up_to = 0
        self._scalars: list[tuple[int, Tensor]] = []
        self._compared: list[tuple[list[int], Tensor]] = []
        """Results of `compare`, with the index of each row."""
        self._waiting: dict[tuple[torch.Size, torch.dtype, torch.device, bool], _Alike] = {}
        self._waiting_elements = 0

    def add(self, scalars: Sequence[Tensor]) -> int:
        """Return the index that the first of them will have."""
        index = self._reserve(len(scalars))
        self._scalars += enumerate(scalars, index)
        return index

    def add_comparison(self, real: Tensor, exact: Tensor, is_gradient: bool) -> int:
        """Return the index of the first figure of `compare`. The tensors may change afterwards.

        Small ones are copied, and later compared with all of their shape at once. Together the
        copies are no larger than the sample of one large tensor.
        """
        index, count = self._reserve(_FIGURES), real.numel()
        if count > _SMALL:
            rows = compare(real[None], exact[None], is_gradient, self._tiny)
            self._compared.append(([index], rows))
            return index
        room = max(count, _LEAST_ROOM)
        if self._waiting_elements + room > _SAMPLE:
            self._compare_waiting()
        real, exact = real.clone(), exact.clone()
        key = real.shape, real.dtype, real.device, is_gradient
        if (alike := self._waiting.get(key)) is None:
            alike = self._waiting[key] = _Alike([], [], [])
        alike.real.append(real)
        alike.exact.append(exact)
        alike.indices.append(index)
        self._waiting_elements += room
        return index

    def read(self) -> list[float]:
        """Return every figure so far, with one host read for each device and dtype."""
        self._compare_waiting()
        scalars: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for index, scalar in self._scalars:
            scalars.setdefault((scalar.device, scalar.dtype), {})[index] = scalar
        for group in scalars.values():
            for index, value in zip(group, torch.stack([*group.values()]).tolist(), strict=True):
                self._values[index] = value
        for device in {rows.device for _, rows in self._compared}:
            here = [each for each in self._compared if each[1].device == device]
            indices = [index for some, _ in here for index in some]
            figures = torch.cat([rows for _, rows in here]).tolist()
            for index, row in zip(indices, figures, strict=True):
                self._values[index : index + _FIGURES] = row
        self._scalars, self._compared, self._read_up_to = [], [], len(self._values)
        return self._values

    def _reserve(self, count: int) -> int:
        if (index := len(self._values)) - self._read_up_to >= _FIGURES_PER_READ:
            self.read()
        self._values += [math.nan] * count
        return index

    def _compare_waiting(self) -> None:
        """If the device has no room, what is left stays for the next call."""
        for key, (real, exact, indices) in list(self._waiting.items()):
            rows = compare(torch.stack(real), torch.stack(exact), key[-1], self._tiny)
            self._compared.append((indices, rows))
            del self._waiting[key]
        self._waiting_elements = 0
