"""Small runs with compensated bf16 weights, and optimizers that torch does not have."""

import torch
from torch.optim import Optimizer

from precision_plugin import Guard
from precision_plugin.base import nested
from precision_plugin.base.parallel import local
from precision_plugin.numerics.compensation.rounding import widen_weight
from precision_plugin.numerics.compensation.state import REMAINDER
from tests.helpers.kit import DEVICE

COMPENSATED = {"dtype": "bf16", "master_weights": "compensated"}


def adamw(model, **options):
    """Its updates are too small for most bf16 weights."""
    return torch.optim.AdamW(model.parameters(), 2e-5, **options)


def precise(weight, optimizer):
    """Return this rank's part of a weight, with its remainder."""
    if weight.dtype == torch.float32:
        return local(weight).detach().cpu()
    remainder = local(optimizer.state[weight][REMAINDER])
    return widen_weight(local(weight).detach().cpu(), remainder.cpu())


def everything(model, optimizer):
    """Return a copy of this rank's weights and optimizer state."""
    both = [model.state_dict(), optimizer.state_dict()["state"]]
    return {path: local(tensor).to("cpu", copy=True) for path, tensor in nested.named(both)}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


class Steady:
    """Weights that are given the same gradients in each run, so that runs can be compared."""

    def __init__(self, make_optimizer, shapes=((48, 40), (40, 8), (8, 8)), **settings):
        self.generator = torch.Generator().manual_seed(0)
        self.model = torch.nn.ParameterList(self.random(shape) / 8 for shape in shapes)
        self.first = torch.cat([p.detach().float().flatten().cpu() for p in self.model])
        self.trends = [self.random(shape) for shape in shapes]
        self.optimizer = make_optimizer(list(self.model))
        settings = COMPENSATED | {"audit": False, "snapshot_every": None} | settings
        self.guard = Guard(self.model, self.optimizer, **settings)

    def random(self, shape):
        return torch.randn(shape, generator=self.generator).to(DEVICE, torch.bfloat16)

    def run(self, steps):
        for _ in range(steps):
            slopes = [(trend + self.random(trend.shape)).float() for trend in self.trends]
            assert self.guard.step(self.loss, slopes).applied
        return self

    def loss(self, slopes):
        return sum((p.float() * slope).sum() for p, slope in zip(self.model, slopes, strict=True))

    def movement(self):
        return torch.cat([precise(p, self.optimizer).flatten() for p in self.model]) - self.first


class Lion(Optimizer):
    """It treats each tensor apart."""

    def __init__(self, weights, lr=2e-5):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["mean"] = torch.zeros_like(weight)
                    state["seen"] = torch.zeros_like(weight, dtype=torch.float32)
                state["seen"] += weight.grad
                weight.sub_(state["mean"].lerp_(weight.grad, 0.1).tanh(), alpha=group["lr"])


class Clipping(torch.optim.SGD):
    """It has a sum over all its tensors, which matters only when the gradients are large."""

    def step(self, closure=None):
        weights = [p for group in self.param_groups for p in group["params"]]
        torch.nn.utils.clip_grad_norm_(weights, 50)
        return super().step(closure)


class Counting(Lion):
    """It keeps its step count to itself."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 1e-4 * self.count
        super().step()


class Wrapping(Optimizer):
    """It leaves the work, and the state, to another optimizer."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 2e-5})
        self.inner = torch.optim.AdamW(weights, 2e-5)

    def step(self, closure=None):
        self.inner.step()


class Unhooked(Optimizer):
    """Like many wrappers, it does not call `Optimizer.__init__`."""

    def __init__(self, weights):
        inner = self.inner = torch.optim.AdamW(weights, 2e-5)
        self.param_groups, self.state, self.defaults = (
            inner.param_groups,
            inner.state,
            inner.defaults,
        )
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def step(self, closure=None):
        self.inner.step()
