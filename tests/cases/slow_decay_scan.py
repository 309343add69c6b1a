"""A gated linear recurrence has a decay just under 1, and takes in one minus that of each input.

In bf16 the decay is exactly 1, so the state takes in nothing and the output is zero.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "silent_rounding"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "scan"
FAILS_UNDER_CUDA_AUTOCAST: bool = False  # exp runs in fp32 there, unless the model casts it back

HELD_OUT_SEED = 1000


class Scan(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rate = nn.Linear(width, width)
        nn.init.zeros_(self.rate.weight)
        nn.init.constant_(self.rate.bias, -7.0)

    def forward(self, x):
        decay = (-F.softplus(self.rate(x))).exp()
        state = torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            state = decay[:, t] * state + (1 - decay[:, t]) * x[:, t]
        return 100 * state


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        self.scan = Scan(8)
        self.head = nn.Linear(8, 2)

    def forward(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.scan(self.embed(x))), y)


def _batch(seed):
    x = torch.randn(64, 12, 2, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1) / 12**0.5


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=1e-2)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
