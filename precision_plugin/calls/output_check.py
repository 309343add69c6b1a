"""Which values in a module's output are a fault, and which are there on purpose."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.base.meshes import own_values
from precision_plugin.base.ranks import Ranks
from precision_plugin.base.torch_internals import without_autocast
from precision_plugin.numerics import norms
from precision_plugin.numerics.finite import can_overflow, peak
from precision_plugin.replay.outcome import Outcome


class OutputCheck(NamedTuple):
    """By default, every value must be finite."""

    masking: bool = False
    """Whether -inf may pass, as in masked logits."""
    gaps: Sequence[Tensor] = ()
    """For each tensor, where fp32 is not finite either, as for a missing value in the input."""

    def peak(self, output: Any) -> Tensor:
        """Return a figure that is finite exactly if the output passes."""
        tensors = _floats(output)
        if [gap.shape for gap in self.gaps] == [tensor.shape for tensor in tensors]:
            pairs = zip(self.gaps, tensors, strict=True)
            tensors = [torch.where(gap, 0, tensor) for gap, tensor in pairs]
        with without_autocast():
            return peak(tensors, self.masking)

    def measure(self, ranks: Ranks, output: Any) -> Outcome:
        """This is the one wait for the device of a healthy call."""
        if self.masking or self.gaps or ranks.size > 1:
            ranks.meet_before_reading()
            return Outcome(*norms.read(ranks, [self.peak(output)]))
        # In as few ops as can be. A NaN or an infinity shows in the extremes.
        ends: list[Tensor] = []
        for tensor in _floats(output):
            ends += tensor.detach().aminmax() if tensor.ndim else [tensor.detach()]
        values = norms.to_floats(ends)
        return Outcome(0.0 if all(map(math.isfinite, values)) else sum(map(abs, values)), 0.0)


STRICT = OutputCheck()
MASKED = OutputCheck(masking=True)


def tensors_of(output: Any) -> list[Tensor]:
    """Also look one level into an object such as a distribution. A KV cache lies deeper."""
    if isinstance(output, Tensor):
        return [output]
    if members := nested.items(output):
        return [tensor for _, member in members for tensor in tensors_of(member)]
    attributes = {} if callable(output) else getattr(output, "__dict__", {})
    return [each for each in attributes.values() if isinstance(each, Tensor)]


def gaps_in(output: Any) -> list[Tensor]:
    return [~tensor.isfinite() for tensor in _floats(output)]


def _floats(output: Any) -> list[Tensor]:
    return list(filter(can_overflow, map(own_values, tensors_of(output))))
