"""A block opens its own autocast, in fp16, whenever mixed precision is switched on in its config.

That overrides the run's bf16, and the activations overflow. The repair is to ignore the inner
context inside that block.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "fixed_cast"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "block"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # fp16 is the default of an inner autocast there

HELD_OUT_SEED = 1000


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mixed = True
        self.value = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16, enabled=self.mixed):
            value = self.value(x)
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
    model.block.mixed = False
    return model


@torch.no_grad()
def score(model) -> float:
    model = copy.deepcopy(model).float().eval()
    model.block.mixed = False
    return model(_batch(HELD_OUT_SEED)).item()
