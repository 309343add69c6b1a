"""Enough of the weights to judge a loss by, where a snapshot of them does not fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics.finite import can_overflow, is_plain
from precision_plugin.numerics.gradients import GradientShard
from precision_plugin.rollback import memory
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.training_state import TrainingState

VALUES = 2**22
"""How many are taken on each rank, unless that leaves a weight fewer than `LEAST_EACH`."""
LEAST_EACH = 1024
"""So a bias or a norm, in which much of a gradient may lie, is taken whole."""
_LARGEST_BUFFER = 2**20


@dataclass(frozen=True)
class Sketch:
    """Evenly spaced values of each weight, with the running statistics and the learning rates."""

    copy: HostCopy
    """Has the form of a snapshot's, with no weights and no moments."""
    samples: Mapping[str, tuple[int, Tensor]]
    """The stride and the values of each weight."""

    @classmethod
    def take(cls, state: TrainingState) -> Self:
        optimized = set(state.optimized())
        pieces = {name: local(p).detach() for name, p in state.trained.items() if p in optimized}
        pieces = {name: p for name, p in pieces.items() if can_overflow(p) and is_plain(p)}
        spacing = sum(piece.numel() for piece in pieces.values()) / VALUES
        samples = {}
        for name, piece in pieces.items():
            stride = _stride(piece.numel(), spacing)
            samples[name] = stride, piece.reshape(-1)[::stride].to("cpu", copy=True)
        buffers = state.buffers_by_path().items()
        small = {path: buffer for path, buffer in buffers if buffer.numel() <= _LARGEST_BUFFER}
        options = [
            {"param_groups": [{"lr": group.get("lr")} for group in optimizer.param_groups]}
            for optimizer in state.optimizers
        ]
        live = {"model": {}, "optimizers": options} | small
        return cls(HostCopy.take(live, ALONE, memory.in_memory), samples)

    def moved_along(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, GradientShard]
    ) -> float:
        """Estimate this rank's share of `dot(gradients, weights - the weights of the sketch)`.

        With n values, the error is about `norm(gradients) * norm(difference) / sqrt(n)`.
        """
        total = 0.0
        for name, (stride, then) in self.samples.items():
            if name not in gradients or gradients[name].grad.layout != torch.strided:
                continue
            now = local(weights[name]).detach().reshape(-1)[::stride]
            if now.shape == then.shape:
                slope = gradients[name].grad.reshape(-1)[::stride].float()
                moved = now.float() - then.to(now.device).float()
                total += float((slope * moved).sum()) * stride * gradients[name].pieces
        return total


def _stride(size: int, spacing: float) -> int:
    """It shares no factor with `size`, or it would keep to a few columns of a matrix."""
    stride = max(min(math.ceil(spacing), size // LEAST_EACH), 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride
