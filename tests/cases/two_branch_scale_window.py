"""One task has a loss in large raw units, and another has a bounded loss with a small weight.

The first forces the loss scale down. At that scale every gradient of the second branch is zero in
fp16, so it never learns, though Adam trains both in fp32. No single scale suits both.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "gradient_underflow"
DTYPE: str = "fp16"
STEPS: int = 60
CULPRIT: str | None = "direction"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # one scale serves the whole model

HELD_OUT_SEED = 1000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.depth = nn.Linear(4, 1)
        self.direction = nn.Linear(4, 3)

    def terms(self, batch):
        x, depth, direction = batch
        return (
            F.mse_loss(100 * self.depth(x).float(), depth),
            1 - F.cosine_similarity(self.direction(x).float(), direction).mean(),
        )

    def forward(self, batch):
        depth, direction = self.terms(batch)
        return depth + 1e-6 * direction


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(256, 4, generator=rng), torch.randn(256, 1, generator=rng)
    return x, 100 * (x[:, :1] + noise), F.normalize(x[:, 1:])


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=3e-2, eps=1e-12)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    depth, direction = copy.deepcopy(model).float().eval().terms(_batch(HELD_OUT_SEED))
    return (depth / 1e5 + direction).item()
