"""A hand-written autograd Function has no AMP decorators.

Autocast lowers its forward, so its backward, which runs outside autocast, multiplies an fp16
gradient by the saved fp32 weight and raises.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "dtype_error"
DTYPE: str = "fp16"
STEPS: int = 60
CULPRIT: str | None = "mix"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # backward is outside autocast there too

HELD_OUT_SEED = 1000


class Contract(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.einsum("bi,io->bo", x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.einsum("bo,io->bi", grad, weight), torch.einsum("bi,bo->io", x, grad)


class Mix(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        return Contract.apply(x, self.weight)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.mix = Mix(16)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.mix(self.embed(x))), y)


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
