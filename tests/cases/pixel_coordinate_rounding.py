"""A flow head adds a sub-pixel offset to pixel coordinates that were cast to the offset's dtype.

Near 1,000 the step of bf16 is 4 or 8 pixels. The coordinates are within 0.4% of fp32, but the loss
is taken on their difference from the target, which the rounding swamps.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "cancellation"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "flow"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the cast is explicit

HELD_OUT_SEED = 1000


class Flow(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.offset = nn.Linear(width, 2)

    def forward(self, hidden, grid):
        offset = self.offset(hidden)
        return grid.to(offset.dtype) + offset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.flow = Flow(16)

    def forward(self, batch):
        x, grid, y = batch
        return F.l1_loss(self.flow(self.embed(x), grid), y)


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    x, grid = torch.randn(64, 4, generator=rng), torch.randint(600, 1900, (64, 2), generator=rng)
    return x, grid.float(), grid + 0.5 * x[:, :2]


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
