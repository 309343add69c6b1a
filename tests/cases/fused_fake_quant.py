"""Quantisation-aware training with torch's fused observer, which takes only fp32.

It is handed a Linear's fp16 output and raises on the first step.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "dtype_error"
DTYPE: str = "fp16"
STEPS: int = 60
CULPRIT: str | None = "quantise"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the observer is on no autocast list

HELD_OUT_SEED = 1000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.quantise = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(averaging_constant=0.5)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.quantise(self.embed(x))), y)


def _batch(seed):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.flip(1)


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=2e-2)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
