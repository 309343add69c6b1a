"""A block's fast path, which is off in an fp32 run, calls .half() whatever the run's dtype.

The activations fit bf16 and not fp16, so a bf16 run overflows at the cast. The repair is to make
the cast do nothing inside that block.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "fixed_cast"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "block"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the cast is explicit

HELD_OUT_SEED = 1000


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fast = True
        self.value = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        value = self.value(x)
        if self.fast:
            value = value.half()
        return self.norm(value.float())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.block = Block(16)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.block(self.embed(x))), y)


def _batch(seed):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
    return 1e5 * x, F.normalize(x)


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=2e-2)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


def healthy_build() -> nn.Module:
    model = build()
    model.block.fast = False
    return model


@torch.no_grad()
def score(model) -> float:
    model = copy.deepcopy(model).float().eval()
    model.block.fast = False
    return model(_batch(HELD_OUT_SEED)).item()
