"""Runs whose activations grow until they overflow fp16."""

import json

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.kit import batches, build

LIMIT = 65504
FP16 = {"dtype": "fp16", "init_scale": 16}


class Gain(nn.Module):
    """Its product peaks at `gain`, and a norm hides that from the loss."""

    def forward(self, x, gain):
        x = x / x.detach().abs().max()
        return F.layer_norm((x * gain).float(), x.shape[-1:])


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hot, self.head = nn.Linear(4, 16), Gain(), nn.Linear(16, 2)

    def forward(self, batch):
        hidden = self.hot(self.embed(batch["x"].to(self.embed.weight.dtype)), batch["gain"].max())
        return F.mse_loss(self.head(hidden.to(self.head.weight.dtype)).float(), batch["y"].float())


def growing():
    return build(Growing)


def with_gains(gains):
    few = batches(8)
    made = [few[step % 8] for step in range(len(gains))]
    return [
        batch | {"gain": torch.full_like(batch["y"], gain)}
        for batch, gain in zip(made, gains, strict=True)
    ]


def exponential(overflow_at, steps, first=100.0):
    """Return the batches of `steps` steps."""
    return with_gains([first * (LIMIT / first) ** (step / overflow_at) for step in range(steps)])


def forecasts(guard):
    return [each for each in guard.incidents if "on course to overflow" in each.message]


def audited_steps(folder):
    rows = map(json.loads, (folder / "incidents.jsonl").read_text().splitlines())
    return [row["step"] for row in rows if row["type"] == "headroom"]
