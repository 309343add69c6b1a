"""A few values of each weight, brought to the host without waiting for the device."""

import ctypes
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from precision_plugin.base.parallel import is_sharded, local
from precision_plugin.base.torch_internals import without_autocast
from precision_plugin.numerics.finite import is_plain

_VALUES = 4096
"""How many are taken in all, unless that leaves too few for each weight."""
_LEAST_EACH = 64
_MOST_BYTES_HELD = 64 * 2**20
"""A view keeps the memory of a model that has moved away, so only a small model's are kept. A step
of a larger one takes long enough to make them anew."""


def can_be_sampled(weight: Tensor) -> bool:
    piece = local(weight)
    inexact = piece.is_complex() or (piece.is_floating_point() and piece.dtype.itemsize > 1)
    return is_plain(piece) and inexact and not piece.is_inference() and 0 not in piece.stride()


class WeightSampler:
    """Takes evenly spaced values of some weights."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = list(weights)
        self._any_sharded = any(map(is_sharded, weights))
        self._views: list[list[Tensor]] = []
        """In runs that are on one device."""
        self._lengths: list[int] = []
        self._addresses: list[int] | None = None
        """Those of the weights, if the views are being kept."""

    def take(self) -> "WeightSample":
        pieces = list(map(local, self.weights)) if self._any_sharded else self.weights
        addresses = list(map(Tensor.data_ptr, pieces))
        if addresses != self._addresses:
            self._make_views(pieces)
            held = sum(piece.untyped_storage().nbytes() for piece in pieces)
            self._addresses = addresses if held <= _MOST_BYTES_HELD else None
        sample = WeightSample(self._views, self._lengths)
        if self._addresses is None:
            self._views = []
        return sample

    def _make_views(self, pieces: Sequence[Tensor]) -> None:
        each, views = max(_VALUES // max(len(pieces), 1), _LEAST_EACH), []
        for piece in pieces:
            size = piece.numel()
            stride = size // each | 1  # odd, or it would keep to one column of most matrices
            views.append(piece.detach().as_strided((size // stride,), (stride,)))
        self._lengths = list(map(len, views))
        self._views = [list(group) for _, group in groupby(views, attrgetter("device"))]


class WeightSample:
    """The values at one moment."""

    def __init__(self, views: list[list[Tensor]], lengths: list[int]) -> None:
        self._lengths = lengths
        self._parts: list[Tensor] = []
        self._arrivals: list[torch.cuda.Event] = []
        with without_autocast():
            for group in views:
                values = torch.cat(group)
                if not values.is_cpu:
                    device, is_cuda = values.device, values.is_cuda
                    values = values.to("cpu", non_blocking=is_cuda)
                    if is_cuda:
                        self._arrivals.append(torch.cuda.current_stream(device).record_event())
                self._parts.append(values)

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

    def norm(self) -> float:
        return float(self._values().abs().double().norm())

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
