"""A small regression with a steady loss, in which harm is easy to see."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.kit import DEVICE


class Regression(nn.Module):
    """Its loss starts near 1.1, and ends near 0.1."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, batch):
        return self.loss(batch)

    def loss(self, batch):
        """When this is called in place of `forward`, an own loop cannot be replayed."""
        return F.mse_loss(self.net(batch["x"]).float(), batch["y"])


def data(count):
    x, noise = torch.randn(2, count, 128, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return [{"x": a, "y": a[:, :2] + 0.3 * b[:, :2]} for a, b in zip(x, noise, strict=True)]


def score(model):
    return model.to(DEVICE).loss(data(1)[0]).item()
