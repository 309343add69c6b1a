"""Ask whether many tensors are finite, and wait for the device once."""

import math
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from precision_plugin.base.meshes import own_values
from precision_plugin.numerics.finite import can_overflow, extremes


class Reading:
    """The least and greatest value of a tensor. It is fetched when asked for, or by `fetch_all`."""

    __slots__ = ("_ends", "_on_device", "storage", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor._values() if tensor.is_sparse else own_values(tensor)
        self.storage = self.tensor.untyped_storage() if self._is_float() else None
        """None for a tensor that cannot be non-finite."""
        self._on_device: Tensor | None = None
        self._ends: list[float] | None = [0.0, 0.0] if self.storage is None else None

    def start(self) -> Self:
        """Measure the tensor as it is now. This does not wait for the device."""
        if self._ends is None and self._on_device is None:
            tensor = self.tensor
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            self._on_device = extremes(real)
        return self

    @property
    def is_bad(self) -> bool:
        return not all(map(math.isfinite, self._fetched()))

    @property
    def has_nan(self) -> bool:
        return any(map(math.isnan, self._fetched()))

    @property
    def only_minus_inf(self) -> bool:
        return not self.tensor.is_complex() and self._fetched()[1] < math.inf

    @staticmethod
    def fetch_all(readings: Iterable["Reading"]) -> None:
        """This makes one host read for each device."""
        waiting: dict[torch.device, dict[Reading, Tensor]] = {}
        for each in readings:
            if (ends := each.start()._on_device) is not None:
                waiting.setdefault(ends.device, {})[each] = ends
        for group in waiting.values():
            for each, values in zip(group, torch.stack(list(group.values())).tolist(), strict=True):
                each._ends, each._on_device = values, None

    def _fetched(self) -> list[float]:
        if self._ends is None:
            self.fetch_all([self])
        assert self._ends is not None
        return self._ends

    def _is_float(self) -> bool:
        return can_overflow(self.tensor) or (self.tensor.is_complex() and self.tensor.numel() > 0)
