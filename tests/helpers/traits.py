"""Things that healthy training code does. Any set of them can be put in one drawn loop.

To add one, subclass `Trait` and override what it needs. It is then drawn with the others.
"""

import copy
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin import is_replaying

WIDTH = 8

OUTSIDE = {}
"""The program's global variables. No replay can put them back, so none may write to them."""


class Trait(nn.Module):
    """A layer of the model, which may also act on the data, on the loss and between steps."""

    replayed_steps = 0
    """In how many steps it gives the guard a reason for an isolated replay."""
    replays_validation = False
    """Whether it does in each validation too, where no gradient can show that a NaN is harmless."""

    def edit_batch(self, batch, index):
        """Change the `index`th batch in place, before training."""

    def before_training(self, model):
        pass

    def forward(self, hidden):
        return hidden

    def edit_loss(self, loss, prediction, batch):
        return loss

    def after_step(self, model, step):
        """`step` counts from 1, and includes the steps that the scaler dropped."""

    def kept(self):
        """Return the state that `state_dict` leaves out."""


class BatchNorm(Trait):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, hidden):
        return self.norm(hidden)


class Dropout(Trait):
    def forward(self, hidden):
        return F.dropout(hidden, 0.2)


class HostNoise(Trait):
    def forward(self, hidden):
        return hidden * (1 + 0.1 * random.random()) + 0.1 * np.random.rand()


class ReusedWeight(Trait):
    """With autocast's cache on, the weight's three gradients are summed in half."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        for _ in range(3):
            hidden = hidden + self.cell(hidden).tanh()
        return hidden


class Recomputed(Trait):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, hidden):
        return hidden + checkpoint(self.block, hidden, use_reentrant=False)


class FrozenLayer(Trait):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, hidden):
        return hidden + self.layer(hidden)


class ThawedLayer(Trait):
    """It is in the optimizer from the start, and is frozen for the first four steps."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def before_training(self, model):
        self.layer.requires_grad_(False)

    def forward(self, hidden):
        return hidden + self.layer(hidden)

    def after_step(self, model, step):
        if step == 4:
            self.layer.requires_grad_(True)


class StochasticDepth(Trait):
    """In half of the batches its weights get no gradient, which is not a gradient of zero."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.layer(hidden) if torch.rand(()) < 0.5 else hidden


class SpectralNorm(Trait):
    """Each call moves the buffers from which the weight is computed."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, hidden):
        return hidden + self.layer(hidden)


class CausalAttention(Trait):
    """Its scores hold -inf, as they should."""

    def forward(self, hidden):
        future = torch.ones(len(hidden), len(hidden), device=hidden.device).triu(1).bool()
        scores = (hidden @ hidden.T / WIDTH).masked_fill(future, -math.inf)
        return hidden + scores.softmax(-1) @ hidden


class Fp32Island(Trait):
    def forward(self, hidden):
        with torch.autocast(hidden.device.type, enabled=False):
            mixing = (hidden.float().T @ hidden.float()).softmax(-1)
            return (hidden.float() @ mixing).to(hidden.dtype)


class InputGradient(Trait):
    """The forward holds a backward of its own, as a force field's or a gradient penalty's does."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, hidden):
        with torch.enable_grad():
            at = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            (force,) = torch.autograd.grad(self.energy(at).sum(), at, create_graph=self.training)
        return hidden + 0.1 * force


class GradientHook(Trait):
    """It sees the scaled gradient once in each backward, and changes it."""

    def before_training(self, model):
        OUTSIDE["seen by the hook"] = []

    def forward(self, hidden):
        if hidden.requires_grad:
            hidden.register_hook(self.halve)
        return hidden

    def halve(self, gradient):
        if not is_replaying():
            OUTSIDE["seen by the hook"].append(gradient.clone())
        return gradient / 2

    def kept(self):
        return OUTSIDE["seen by the hook"]


class OwnGenerator(Trait):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, hidden):
        return hidden + 0.1 * torch.randn(hidden.shape, generator=self.generator).to(hidden)

    def kept(self):
        return self.generator.get_state()


class CarriedState(Trait):
    state = 0.0

    def forward(self, hidden):
        hidden = hidden + 0.5 * self.state
        self.state = hidden.detach().tanh()
        return hidden

    def kept(self):
        return self.state


class CarriedOutside(Trait):
    def forward(self, hidden):
        hidden = hidden + 0.5 * OUTSIDE.get("state", 0.0)
        if not is_replaying():
            OUTSIDE["state"] = hidden.detach().tanh()
        return hidden

    def kept(self):
        return OUTSIDE["state"]


class Metrics(Trait):
    """One is called and one is updated. A third is not in the model."""

    def __init__(self):
        super().__init__()
        self.called, self.updated = torchmetrics.MeanSquaredError(), torchmetrics.CatMetric()
        OUTSIDE["samples"] = torchmetrics.SumMetric()

    def edit_loss(self, loss, prediction, batch):
        self.called(prediction.detach(), batch["y"].float())
        self.updated.update(prediction.detach().mean())
        if not is_replaying():
            OUTSIDE["samples"].update(len(prediction))
        return loss

    def kept(self):
        metrics = self.called, self.updated, OUTSIDE["samples"]
        return [(metric.compute(), metric.update_count) for metric in metrics]


class MaskedBatches(Trait):
    """Every third batch has no label. Its mean over nothing is NaN, with gradients of zero."""

    replayed_steps, replays_validation = 1, True

    def edit_batch(self, batch, index):
        batch["label"] = batch["y"].argmax(1)
        if index % 3 == 2:
            batch["label"].fill_(-100)

    def edit_loss(self, loss, prediction, batch):
        return loss + F.cross_entropy(prediction, batch["label"])


class MissingValues(Trait):
    """NaN marks the targets that are missing, and the loss leaves them out."""

    def edit_batch(self, batch, index):
        batch["sparse"] = batch["y"].clone()
        batch["sparse"][index % 4 :: 4] = math.nan

    def edit_loss(self, loss, prediction, batch):
        known = ~batch["sparse"].isnan()
        return loss + (prediction[known] - batch["sparse"][known]).abs().mean()


class EditedBatch(Trait):
    """The loss code writes to its batch, so a second run on that batch would differ."""

    def edit_loss(self, loss, prediction, batch):
        batch["y"] = batch["y"] * 0.9
        return loss + 0.1 * (prediction - batch["y"]).abs().mean()


class NegativeLoss(Trait):
    """It passes through zero as it falls, as a log-likelihood does."""

    def edit_loss(self, loss, prediction, batch):
        return loss - 1.5


class HarderData(Trait):
    """The loss and its gradients jump, so a scale that has worked overflows."""

    replayed_steps = 5  # when the loss has been high for 1, 2, 5 and 25 steps, and at the end

    def edit_batch(self, batch, index):
        if index >= 14:
            batch["y"] *= 8


class Reloads(Trait):
    """Goes back to the first weights, as each fold of a cross-validation does."""

    replayed_steps = 1

    def before_training(self, model):
        OUTSIDE["first weights"] = copy.deepcopy(model.state_dict())

    def after_step(self, model, step):
        if step % 13 == 0:
            model.load_state_dict(OUTSIDE["first weights"])


class ClippedWeights(Trait):
    def after_step(self, model, step):
        with torch.no_grad():
            model.head.weight.clamp_(-0.3, 0.3)


ALL = Trait.__subclasses__()
