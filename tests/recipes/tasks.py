"""Training recipes that keep state in awkward places. Each takes a batch and returns its loss."""

import copy
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint


class Body(nn.Module):
    """`hot` overflows fp16 if the batch has a `gain`, which the norm then hides from the loss."""

    def __init__(self):
        super().__init__()
        self.embed, self.hot = nn.Linear(4, 16), nn.Linear(16, 16, bias=False)
        self.norm = nn.LayerNorm(16)
        self.hot.weight.data *= 100

    def forward(self, x, gain):
        return self.norm(self.hot(self.embed(x) * gain)).float()


class Recipe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.calls = Body(), nn.Linear(16, 2), 0

    def forward(self, batch):
        self.calls += 1
        return self.loss(batch["x"], batch["y"], batch.get("gain", 1))

    def error(self, hidden, y):
        return F.mse_loss(self.head(hidden).float(), y)

    def kept(self):
        """Return the state that `state_dict` leaves out."""
        return []


class Distillation(Recipe):
    """Reads hidden states through hooks that it installs in its first step."""

    def __init__(self):
        super().__init__()
        self.teacher, self.hidden, self.hooked = Body().requires_grad_(False), [], False

    def loss(self, x, y, gain):
        if not self.hooked:
            for each in (self.teacher, self.body):
                each.norm.register_forward_hook(lambda *seen: self.hidden.append(seen[2].float()))
            self.hooked = True
        self.teacher(x, 1)
        error = self.error(self.body(x, gain), y)
        taught, learned = self.hidden
        self.hidden.clear()
        return error + F.mse_loss(learned, taught)


class MomentumTeacher(Recipe):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def loss(self, x, y, gain):
        for slow, fast in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)
        hidden = self.body(x, gain)
        return self.error(hidden, y) + F.mse_loss(hidden, self.teacher(x.flip(0), 1))


class TruncatedBptt(Recipe):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.Linear(32, 16), None

    def loss(self, x, y, gain):
        hidden = self.body(x, gain)
        before = torch.zeros_like(hidden) if self.state is None else self.state
        state = self.cell(torch.cat([hidden, before], 1)).float().tanh()
        self.state = state.detach()
        return self.error(state, y)

    def kept(self):
        return self.state


class Adversarial(Recipe):
    def loss(self, x, y, gain):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.error(self.body(x, gain), y), x)
        return self.error(self.body(x.detach() + 0.1 * slope.tanh(), gain), y)


class GradientPenalty(Recipe):
    def loss(self, x, y, gain):
        hidden = self.body(x, gain)
        (slope,) = torch.autograd.grad(self.head(hidden).tanh().sum(), hidden, create_graph=True)
        return self.error(hidden, y) + slope.square().mean()


class NegativeQueue(Recipe):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(64, 16))
        self.position = 0

    def loss(self, x, y, gain):
        hidden = self.body(x, gain)
        contrast = (hidden @ self.queue.clone().T / 16).float().logsumexp(1).mean()
        self.queue[self.position : self.position + len(x)] = hidden.detach()
        self.position = (self.position + len(x)) % len(self.queue)
        return self.error(hidden, y) + contrast

    def kept(self):
        return self.position


class MovingCodebook(Recipe):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(4, 16), requires_grad=False)

    def loss(self, x, y, gain):
        hidden = self.body(x, gain)
        shares = (hidden @ self.codes.clone().T / 16).float().softmax(1).detach()
        self.codes.data.mul_(0.8).add_(0.02 * shares.T @ hidden.detach())
        return self.error(hidden + (shares @ self.codes).detach(), y)


class Mixup(Recipe):
    """Draws from a generator of each kind."""

    def __init__(self):
        super().__init__()
        self.sources = {"numpy": np.random.default_rng(0), "python": random.Random(0)}
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, x, y, gain):
        share = self.sources["numpy"].beta(2, 2) * self.sources["python"].random()
        order = torch.randperm(len(x), generator=self.generator).to(x.device)
        return self.error(self.body(x.lerp(x[order], share), gain), y.lerp(y[order], share))

    def kept(self):
        return [copy.deepcopy(each).random() for each in self.sources.values()]


class SpectralNorm(Recipe):
    def __init__(self):
        super().__init__()
        self.critic = spectral_norm(nn.Linear(16, 16), n_power_iterations=1)
        self.stats = nn.BatchNorm1d(16)

    def loss(self, x, y, gain):
        return self.error(self.stats(self.critic(self.body(x, gain))), y)


class Recomputed(Recipe):
    def loss(self, x, y, gain):
        def dropped(x):
            hidden = self.body(x, gain)
            return hidden * (torch.rand(hidden.shape).to(x.device) > 0.2)

        return self.error(checkpoint(dropped, x, use_reentrant=False), y)


class ExperienceReplay(Recipe):
    def __init__(self):
        super().__init__()
        self.memory = deque(maxlen=3)

    def loss(self, x, y, gain):
        self.memory.append((x, y))
        x, y = map(torch.cat, zip(*self.memory, strict=True))
        return self.error(self.body(x, gain), y)

    def kept(self):
        return list(self.memory)


class Schedule:
    def __init__(self):
        self.weights = {"penalty": [0.0]}


class AnnealedPenalty(Recipe):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()

    def loss(self, x, y, gain):
        weights, hidden = self.schedule.weights["penalty"], self.body(x, gain)
        weights.append(weights[-1] + 0.01)
        return self.error(hidden, y) + weights[-1] * hidden.square().mean()

    def kept(self):
        return self.schedule.weights


class ExpertBalancing(Recipe):
    """Moves a router's bias by the load, without a gradient."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.register_buffer("bias", torch.zeros(4), persistent=False)

    def loss(self, x, y, gain):
        hidden = self.body(x, gain)
        shares = (self.router(hidden).float() + self.bias).softmax(1)
        self.bias = self.bias - (shares.detach().mean(0) - 0.25)
        return self.error(hidden * shares.repeat(1, 4), y)

    def kept(self):
        return self.bias


class EditsItsBatch(Recipe):
    def loss(self, x, y, gain):
        return self.error(self.body(x.mul_(0.5), gain), y.add_(0.1))


class LazyTable(Recipe):
    """Makes a table in its first step, and a longer one in its fifth."""

    table = None

    def loss(self, x, y, gain):
        if self.table is None or self.calls == 5:
            self.table = torch.rand(self.calls, 16).to(x.device)
        return self.error(self.body(x, gain) + self.table.mean(0), y)

    def kept(self):
        return self.table


ALL = Recipe.__subclasses__()
