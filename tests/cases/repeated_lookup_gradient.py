"""A small table is projected and then looked up thousands of times in each batch.

The backward of the look-up adds into a bf16 row, which stops growing after some 256 equal terms.
The forward is sound, and the table's gradient is a small fraction of the true one.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "silent_gradient"
DTYPE: str = "bf16"
STEPS: int = 40
CULPRIT: str | None = "table"
FAILS_UNDER_CUDA_AUTOCAST: bool = False  # CUDA's kernel adds in fp32, and the CPU's in bf16

HELD_OUT_SEED = 1000


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.eye(2))
        self.project = nn.Linear(2, 4, bias=False)

    def forward(self, ids):
        return F.embedding(ids, self.project(self.codes))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = Table()
        self.head = nn.Linear(4, 4)

    def forward(self, batch):
        ids, x, y = batch
        return F.mse_loss(self.table(ids) + self.head(x), y)


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    ids, x = torch.randint(2, (8192,), generator=rng), 0.1 * torch.randn(8192, 4, generator=rng)
    return ids, x, (4.0 * ids - 2)[:, None].expand(-1, 4)


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=0.25)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
