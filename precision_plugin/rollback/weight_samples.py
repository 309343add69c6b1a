"""A few values of each weight, brought to the host without waiting for the device."""

import ctypes
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.numerics.finite import is_plain

_VALUES = 4096
"""How many are taken in all, unless that leaves too few for each weight."""
_LEAST_EACH = 64


def can_be_sampled(weight: Tensor) -> bool:
    piece = local(weight)
    inexact = piece.is_complex() or (piece.is_floating_point() and piece.dtype.itemsize > 1)
    return is_plain(piece) and inexact and not piece.is_inference() and 0 not in piece.stride()


class WeightSample:
    """Evenly spaced values. No view is kept, since it would hold a model that has moved away."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        each = max(_VALUES // max(len(weights), 1), _LEAST_EACH)
        self._lengths: list[int] = []
        self._parts: list[Tensor] = []
        self._arrivals: list[torch.cuda.Event] = []
        views = []
        with torch.no_grad():
            for piece in map(local, weights):
                size = piece.numel()
                stride = size // each | 1  # odd, or it would keep to one column of most matrices
                self._lengths.append(size // stride)
                views.append(piece.as_strided((size // stride,), (stride,)))
            for device, group in groupby(views, attrgetter("device")):
                values = torch.cat(list(group))
                self._parts.append(values.to("cpu", non_blocking=values.is_cuda))
                if values.is_cuda:
                    self._arrivals.append(torch.cuda.current_stream(device).record_event())

    def equals(self, other: "WeightSample") -> bool:
        """Compare the bits, so that a NaN which is still there is no change."""
        return self._lengths == other._lengths and self._bytes() == other._bytes()

    def distances(self, earlier: "WeightSample") -> Tensor | None:
        """Return how far each weight has moved, or None if these are not the same weights.

        Only finite values count. One that has become finite has moved infinitely far.
        """
        if self._lengths != earlier._lengths:
            return None
        now, then = self._values(), earlier._values()
        squares = (now - then).abs().double().square().nan_to_num(torch.inf, torch.inf)
        lengths = torch.tensor(self._lengths, device="cpu")
        return torch.segment_reduce(squares.where(now.isfinite(), 0), "sum", lengths=lengths).sqrt()

    def _bytes(self) -> bytes:
        values = self._values()
        return ctypes.string_at(values.data_ptr(), values.nbytes)

    def _values(self) -> Tensor:
        while self._arrivals:
            # By the time that a step has read its loss, they are there.
            if not (arrival := self._arrivals.pop()).query():
                arrival.synchronize()
        if len(self._parts) != 1:
            self._parts = [torch.cat(self._parts or [torch.empty(0, device="cpu")])]
        return self._parts[0]
