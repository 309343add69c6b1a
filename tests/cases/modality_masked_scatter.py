"""A multimodal model drops projected audio features into a sequence of token embeddings.

Under autocast the embedding stays fp32 and the projection is bf16, and masked_scatter wants one
dtype, so it raises on the first step.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "dtype_error"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "merge"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # masked_scatter is on no autocast list

HELD_OUT_SEED = 1000


class Merge(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens = nn.Embedding(8, width)
        self.project = nn.Linear(4, width)

    def forward(self, ids, audio):
        return self.tokens(ids).masked_scatter((ids == 0)[..., None], self.project(audio))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.merge = Merge(16)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        ids, audio, y = batch
        return F.mse_loss(self.head(self.merge(ids, audio).sum(1)), y)


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    ids, audio = torch.randint(1, 8, (32, 3), generator=rng), torch.randn(32, 4, generator=rng)
    ids[:, 1] = 0
    return ids, audio, audio + 0.1 * ids.sum(1, keepdim=True)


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
