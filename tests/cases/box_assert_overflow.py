"""A detector's decoder overflows fp16 on some images, and the boxes become NaN.

The loss asserts that each box's corners are in order, which NaN fails, so the overflow shows as an
AssertionError and never as a NaN loss.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "own_check"
DTYPE: str = "fp16"
STEPS: int = 60
CULPRIT: str | None = "decoder"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the Linear is fp16 there too

HELD_OUT_SEED = 1000


class Decoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.refine = nn.Linear(width, width, bias=False)
        self.norm = nn.LayerNorm(width)
        with torch.no_grad():
            self.refine.weight *= 3000

    def forward(self, x):
        return self.norm(self.refine(x).float())


class BoxLoss(nn.Module):
    def forward(self, boxes, target):
        low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
        assert (high >= low).all(), "corners out of order"
        return F.mse_loss(boxes, target)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16, bias=False)
        self.decoder = Decoder(16)
        self.head = nn.Linear(16, 4)
        self.loss = BoxLoss()

    def forward(self, batch):
        x, y = batch
        return self.loss(self.head(self.decoder(self.embed(x))).sigmoid(), y)


def _batch(seed):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
    y = (2 * F.normalize(x)).sigmoid()
    if seed % 10 == 5:
        x[0] *= 100  # a hard image
    return x, y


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
