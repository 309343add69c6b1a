"""A reward module hands its scores to NumPy to keep a statistic for the log.

NumPy has no bf16, so the conversion raises a TypeError on the first step.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "dtype_error"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "reward"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the scores are bf16 there too

HELD_OUT_SEED = 1000


class Reward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.value = nn.Linear(width, 1)

    def forward(self, hidden):
        scores = self.value(hidden)
        self.logged_mean = float(scores.detach().cpu().numpy().mean())
        return scores


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.reward = Reward(16)

    def forward(self, batch):
        x, y = batch
        return F.mse_loss(self.reward(self.embed(x)), y)


def _batch(seed):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1, keepdim=True)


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
