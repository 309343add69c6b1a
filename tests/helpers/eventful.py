"""One short run that needs every remedy, with each fault on rank 1. It is resumed after them."""

import math

import torch
from torch import nn

from tests.helpers import jobs
from tests.helpers.kit import build

INIT_SCALE = 128
SAVED = 10
"""The batches before the checkpoint."""
_POISONED_UPDATE = 7


class Cancels(nn.Module):
    """In either half type the result is wrong, and finite."""

    def forward(self, x, batch):
        return (x + 3e4) - 3e4 if batch.get("cancels") else x


class Saturates(nn.Module):
    """In either half type this takes the log of 0."""

    def forward(self, x, batch):
        return x + 0 * (1 - (0 * x + 0.9999)).log() if batch.get("saturates") else x


class Model(jobs.Model):
    def __init__(self):
        super().__init__()
        self.cancels, self.saturates = Cancels(), Saturates()

    def predict(self, batch):
        hidden = self.saturates(self.embed(batch["x"].to(self.embed.weight.dtype)), batch)
        return self.head(self.norm(self.hot(self.cancels(self.drop(hidden), batch))))


def new_model():
    model = build(Model)
    model.drop = nn.Linear(16, 16)  # a half layer between the two that are to be promoted
    return model


def data_of(rank):
    data = jobs.data_of(rank)
    if rank == 1:
        data[0]["cancels"], data[2]["weight"], data[3]["saturates"] = True, 1e4, True
        data[5]["x"] *= math.nan
    return data


def poisoning(optimizer):
    return jobs.poisoning(optimizer, "rollback", after=_POISONED_UPDATE)


def assert_all_was_mended(ending, is_scaled=True):
    expected = ["promote", "rescale", "promote", "skip", "rollback"]
    expected = [each for each in expected if is_scaled or each != "rescale"]
    promoted = [name.removeprefix("model.") for name in ending.promoted]
    assert (ending.actions, promoted) == (expected, ["cancels", "saturates"]), ending.messages


def assert_resumed(resumed, unbroken):
    found = resumed.actions, resumed.promoted, resumed.scale
    assert found == ([], unbroken.promoted, unbroken.scale), (found, resumed.messages)
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
