"""Which values in a module's output are a fault, and which are there on purpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics import gradients
from precision_plugin.numerics.finite import can_overflow, peak
from precision_plugin.replay.replay import Outcome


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
        return peak(tensors, self.masking)

    def measure(self, ranks: Ranks, output: Any) -> Outcome:
        return Outcome(*gradients.read(ranks, [self.peak(output)]))


MASKED = OutputCheck(masking=True)


def gaps_in(output: Any) -> list[Tensor]:
    return [~tensor.isfinite() for tensor in _floats(output)]


def _floats(output: Any) -> list[Tensor]:
    return list(filter(can_overflow, nested.tensors(output)))
