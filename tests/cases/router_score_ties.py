"""A router picks the expert with the highest sigmoid score, and all its logits are high.

In bf16 the scores are within 0.4% of fp32 but tie, so nearly every token goes to the first expert
and the experts cannot specialise. The router is frozen, as is usual in fine-tuning.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "wrong_choice"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "router"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # sigmoid keeps its input's dtype

HELD_OUT_SEED = 1000


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Linear(4, 4).requires_grad_(False)
        self.logits.weight.copy_(0.3 * torch.eye(4))
        self.logits.bias.fill_(6.5)

    def forward(self, x):
        return self.logits(x).sigmoid().topk(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()
        self.experts = nn.Linear(4, 16)

    def forward(self, batch):
        x, y = batch
        weight, chosen = self.router(x)
        outputs = self.experts(x).view(-1, 4, 4)[torch.arange(len(x)), chosen[:, 0]]
        return F.mse_loss(weight * outputs, y)


def _batch(seed):
    x = torch.randn(128, 4, generator=torch.Generator().manual_seed(seed))
    return x, x * torch.tensor([1.0, -1.0, 2.0, -2.0])[x.argmax(1), None]


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=8e-2)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
