"""Masked pre-training writes a learned fp32 mask vector into half-precision features by index.

Indexed assignment does not promote, so it raises on the first step.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "dtype_error"
DTYPE: str = "fp16"
STEPS: int = 60
CULPRIT: str | None = "mask"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # index_put_ is in place, so autocast leaves it

HELD_OUT_SEED = 1000


class Mask(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width))

    def forward(self, features, hidden):
        features = features.clone()
        features[hidden] = self.vector
        return features


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.mask = Mask(16)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        x, hidden, y = batch
        return F.mse_loss(self.head(self.mask(self.embed(x), hidden)), y)


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    x, hidden = torch.randn(8, 6, 4, generator=rng), torch.rand(8, 6, generator=rng) < 0.3
    return x, hidden, torch.where(hidden[..., None], 1.0, x)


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
