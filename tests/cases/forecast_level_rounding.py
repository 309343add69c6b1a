"""A forecaster undoes its standardisation in fp32, and then casts back to the network's dtype.

The series move by about 1 around a level of thousands, where bf16 numbers are 16 or 32 apart. The
forecast is under 0.4% off, yet all that it says is lost.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "silent_rounding"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "restore"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the cast is the model's own

HELD_OUT_SEED = 1000


class Restore(nn.Module):
    def forward(self, standard, level, spread):
        return (standard.float() * spread + level).to(standard.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(12, 2)
        self.restore = Restore()

    def forward(self, batch):
        past, future = batch
        level, spread = past.mean(1, keepdim=True), past.std(1, keepdim=True)
        forecast = self.restore(self.net((past - level) / spread), level, spread)
        return F.l1_loss(forecast.float(), future)


def _batch(seed):
    level, phase = torch.rand(2, 32, 1, generator=torch.Generator().manual_seed(seed))
    series = 3000 + 4000 * level + (0.8 * torch.arange(14) + 6.28 * phase).sin()
    return series[:, :12], series[:, 12:]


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
