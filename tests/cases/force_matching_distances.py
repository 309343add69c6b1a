"""An interatomic potential is trained on forces, so its forward calls autograd.grad.

Squared distances are expanded into a matrix product, which autocast lowers to bf16. Far from the
origin the terms cancel and the distances are noise. Everything stays finite.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

KIND: str = "inner_gradient"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "distances"
FAILS_UNDER_CUDA_AUTOCAST: bool = True  # the matrix product is lowered

HELD_OUT_SEED = 1000


class Distances(nn.Module):
    def forward(self, positions):
        squares = positions.square().sum(-1)
        return squares[:, 0] + squares[:, 1] - 2 * (positions @ positions.mT)[:, 0, 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.distances = Distances()
        self.register_buffer("centres", torch.linspace(0, 6, 8))
        self.energy = nn.Linear(8, 1, bias=False)

    def forward(self, batch):
        positions, y = batch
        positions = positions.detach().requires_grad_()
        basis = (-(self.distances(positions)[:, None] - self.centres).square() / 2).exp()
        (slope,) = torch.autograd.grad(self.energy(basis).sum(), positions, create_graph=True)
        return F.mse_loss(-slope[:, 0], y)


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    first = 20 + 20 * torch.rand(128, 3, generator=rng)
    bond = F.normalize(torch.randn(128, 3, generator=rng)) * (1 + torch.rand(128, 1, generator=rng))
    force = bond * (1.5 * bond.square().sum(1, keepdim=True)).sin()
    return torch.stack([first, first + bond], 1), force


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=5e-2)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
