"""The step casts the model to bf16 whenever it finds the weights in another dtype.

Small updates are then rounded away, and masters made before the first step do not outlast it.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "half_params"
DTYPE: str = "bf16"
STEPS: int = 80
CULPRIT: str | None = None
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the fault is in the weights' dtype

HELD_OUT_SEED = 1000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        with torch.no_grad():
            self.body.weight.copy_(1.5 * torch.eye(8))
            self.body.bias.zero_()

    def forward(self, batch):
        x, y = batch
        if torch.is_autocast_enabled(x.device.type) and self.body.weight.dtype != torch.bfloat16:
            self.to(torch.bfloat16)
        return F.mse_loss(self.body(x).float(), y)


def _batch(seed):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
    return x, 1.6 * x


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=2e-3, weight_decay=0.0)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
